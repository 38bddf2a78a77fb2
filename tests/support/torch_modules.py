"""Modules for `share(device=...)`. Only a process that has PyTorch imports this."""

import socket
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Scores:
    logits: torch.Tensor
    best: torch.Tensor


class Classifier(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(3 * 64 * 64, 32), nn.Tanh(), nn.Linear(32, 4)
        )
        self.embedding, self.scale, self.passes = nn.Embedding(50, 8), 1.0, 0

    def forward(self, x):
        self.passes += 1
        return self.scale * self.layers(x)

    def score(self, batch, offset=0):
        logits = self(batch["image"]) + batch["bias"] + offset
        return Scores(logits, logits.argmax(1))

    def embed(self, ids):
        vectors = self.embedding(ids) * (ids > 0)[..., None]
        return vectors, vectors.sum(1)

    def look(self, *values):
        return [describe(value) for value in values]

    def double(self, x, times=1):
        return (2 * x).repeat(times, *[1] * (x.ndim - 1))

    def halves(self, x):
        yield from x.chunk(2)

    def with_layer(self, x):
        return 2 * x, self.layers

    def peak(self, x):
        return x.flatten(1) / x.flatten(1).max().item() * x.flatten(1).max().item()

    def noisy(self, x):
        return torch.rand_like(x)

    def hold(self, gate, x=None):
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(gate)
            peer.recv(1)
        return x


def describe(value):
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(describe, value))
    if isinstance(value, torch.Tensor):
        return f"{value.device.type} {value.dtype} {value.tolist()}"
    return describe(vars(value)) if isinstance(value, Scores) else type(value).__name__


class Counter:
    """It chooses the GPU itself, and counts there with a graph of its own."""

    def __init__(self, start, megabytes):
        self.counts = torch.full((megabytes, 1 << 18), start, dtype=torch.int32, device="cuda")
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.counts += 1

    def count(self):
        self.graph.replay()
        least, most = self.counts.aminmax()
        return int(least), int(most), self.counts.data_ptr()

    def scratch(self, megabytes):
        return int(torch.ones(megabytes << 20, dtype=torch.uint8, device="cuda")[-1])
