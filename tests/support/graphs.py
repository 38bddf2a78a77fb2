"""HAL graphs for tests, and the conformance vectors, which are not part of the repository."""

import functools
import os
from pathlib import Path

import numpy as np

from nnburst import hal
from nnburst.cli.conformance import vectors

VECTORS = Path(
    os.environ.get("NNBURST_TEST_VECTORS", Path(__file__).parents[3] / "shared/nnapi-vectors")
)


def vector_files():
    return sorted(map(str, VECTORS.glob("*.jsonl.gz")))


@functools.cache
def vector_lines():
    return [line for path in vector_files() for _, line in vectors.read_lines(path)]


def adding(amount, shape=(4,), output_shape=None):
    b = hal.ModelBuilder()
    y = b.add(b.input("x", shape), [amount], out=hal.tensor(output_shape or shape))
    return b.build({"y": y})


def counting_to():
    """Adds `step` to 0 for as long as that is below `limit`."""

    def part(make):
        b = hal.ModelBuilder()
        return b.build(make(b, *(b.input(name, (1,)) for name in ("total", "limit", "step"))))

    below = part(lambda b, total, limit, step: b.less(total, limit))
    grow = part(lambda b, total, limit, step: b.add(total, step))
    b = hal.ModelBuilder()
    values = [b.constant([0.0]), b.input("limit", (1,)), b.input("step", (1,))]
    return b.build({"total": b.while_(below, grow, values, out=hal.tensor((1,)))})


def chain(length):
    """That many operations of several kinds, each reading the one before."""
    b = hal.ModelBuilder()
    x = b.input("x", (1, 8, 8, 4))
    weights = np.eye(4).reshape(4, 1, 1, 4)
    for n in range(length):
        x = [b.relu, lambda x: b.add(x, [1.0]), lambda x: b.conv_2d(x, weights, np.zeros(4))][
            n % 3
        ](x)
    return b.build(x)


def floats(memory):
    return memory.array(memory.size // 4, "float32")


def in_place(source, target):
    """A request from one pool or driver buffer to another, each wholly one tensor."""
    ends = source, target
    arguments = [hal.Argument(at, 0, getattr(end, "size", 0)) for at, end in enumerate(ends)]
    return hal.Request(arguments[:1], arguments[1:], ends)
