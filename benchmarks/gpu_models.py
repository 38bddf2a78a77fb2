"""What the workers of gpu_sharing.py build."""

import torch


def saved(path):
    return torch.load(path, weights_only=False).requires_grad_(False)


class Layers(torch.nn.Module):
    """Matrices of 64 MB, which add `number` to their input."""

    def __init__(self, number, gigabytes):
        super().__init__()
        count = round(gigabytes * 1e9 / 4096**2 / 4)
        self.weights = [torch.eye(4096, device="cuda") for _ in range(count)]
        self.bias = torch.full((4096,), float(number), device="cuda")

    def forward(self, x):
        for weight in self.weights:
            x = x @ weight
        return x + self.bias


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x
