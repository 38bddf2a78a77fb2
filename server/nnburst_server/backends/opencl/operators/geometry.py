"""Arithmetic on shapes."""

import math

import numpy as np

from nnburst_shared.contract.types import Shape

from ..placement.graph import OnnxNode
from ..trace import Trace


def strides_of(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_strides(shape: Shape, to: Shape) -> Shape:
    if np.broadcast_shapes(shape, to) != to:
        raise ValueError(f"{shape} does not broadcast to {to}")
    own = [0 if extent == 1 else s for extent, s in zip(shape, strides_of(shape), strict=True)]
    return (*[0] * (len(to) - len(shape)), *own)


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis}")
    return axis % rank


def axes_of(trace: Trace, node: OnnxNode) -> list[int]:
    """An attribute in older opsets, and the second input in newer ones."""
    given = (
        trace.on_host[node.input(1)].ravel() if node.input(1) else node.attributes.get("axes", [])
    )
    return [int(axis) for axis in given]


def split_at(shape: Shape, start: int, stop: int) -> tuple[int, int, int]:
    """The elements before, within and after a range of axes."""
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])
