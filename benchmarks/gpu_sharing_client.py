"""ADDRESS ROLE: "turns" calls large modules at random. "actor" calls a policy, with its p99."""

import random
import sys
import time

import numpy as np

import nnburst

from .rounds import serve_rounds

MODELS, GIGABYTES = 8, 4


def share_layers(address, number, **keywords):
    given = {"args": [number, GIGABYTES], "name": f"layers{number}", "device": "cuda"}
    return nnburst.share("benchmarks.gpu_models:Layers", address=address, **given | keywords)


def call_layers(model, number):
    x = np.float32(random.randrange(1000)) * np.ones((1, 4096), np.float32)
    assert (model(x) == x + number).all()


def take_turns(address):
    models = [share_layers(address, number) for number in range(MODELS)]
    serve_rounds(lambda: call_layers(models[n := random.randrange(MODELS)], n), lambda _: True)


def act(address):
    policy = nnburst.load("policy", address=address)
    frames = np.zeros((1, 4, 84, 84), np.float32)
    for line in sys.stdin:
        end, seconds = float(line), []
        while (began := time.monotonic()) < end or not seconds:
            (scores,) = policy.run(frames).values()
            seconds.append(time.monotonic() - began)
            assert scores[0, 0] == policy.version
        print(len(seconds), np.quantile(seconds, 0.99), flush=True)


if __name__ == "__main__":
    {"turns": take_turns, "actor": act}[sys.argv[2]](sys.argv[1])
