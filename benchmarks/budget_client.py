"""ADDRESS: a client that calls many large objects at random."""

import random
import sys

import numpy as np

import nnburst

from .rounds import serve_rounds

MODELS, MEGABYTES = 12, 300


class Table:
    def __init__(self, number):
        self.values = np.full(MEGABYTES * 10**6, number, np.uint8)

    def look_up(self, at):
        return self.values[at]


def share_all(address):
    share = {"factory": "benchmarks.budget_client:Table", "stateful": False, "address": address}
    return [nnburst.share(args=[n], name=f"table{n}", **share) for n in range(MODELS)]


def main(address):
    models = share_all(address)

    def call():
        number = random.randrange(MODELS)
        assert models[number].look_up(random.randrange(10**6)) == number

    serve_rounds(call, lambda _: True)


if __name__ == "__main__":
    main(*sys.argv[1:])
