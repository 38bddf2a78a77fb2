"""WAY KIND: an actor of a shared policy, or the policy in-process on ready batches.

WAY is a driver's address, or a number of rows. KIND is "arrays" or "tensors".
"""

import sys

import numpy as np
import torch

from .rounds import serve_rounds

WIDTH, LAYERS = 1024, 3


class ActorCritic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inputs = torch.nn.Linear(64 + 16, WIDTH)
        self.body = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS - 1))
        self.actor, self.critic = torch.nn.Linear(WIDTH, 18), torch.nn.Linear(WIDTH, 1)
        self.requires_grad_(False)

    def forward(self, obs):
        parts = [torch.as_tensor(obs["state"]), torch.as_tensor(obs["goal"])]
        x = self.inputs(torch.cat(parts, 1)).relu()
        for layer in self.body:
            x = layer(x).relu()
        return self.actor(x), self.critic(x)


def main(way, kind):
    torch.set_num_threads(1)
    random, own = np.random.default_rng(), ActorCritic()
    rows = int(way) if way.isdigit() else 1
    convert = torch.from_numpy if kind == "tensors" else np.asarray
    widths = {"state": 64, "goal": 16}
    obs = {key: convert(random.random((rows, n), np.float32)) for key, n in widths.items()}
    policy, expected = own, own(obs)
    if not way.isdigit():
        import nnburst

        factory = f"{__spec__.name}:ActorCritic"
        policy = nnburst.share(
            factory, name=kind, batched={"forward": ["obs"]}, threads=1, address=way
        )
    serve_rounds(
        lambda: policy(obs),
        lambda y: all(torch.allclose(*pair, atol=1e-5) for pair in zip(y, expected, strict=True)),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
