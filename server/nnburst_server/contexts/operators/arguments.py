from typing import NamedTuple

import numpy as np

from nnburst_shared.contract.types import Array


class Stored(NamedTuple):
    """A tensor as its operand stores it."""

    codes: Array
    scale: float
    zero_point: int


def floats(name: str, array: Array, *shape: int) -> Array:
    """As float32, having checked its shape. -1 is any extent."""
    if any(wanted not in (-1, found) for wanted, found in zip(shape, array.shape, strict=True)):
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    return array.astype(np.float32, copy=False)
