"""Fused activations."""

import math

import numpy as np

from nnburst_shared.graph.types import FusedActivation

from .net import Tensor

_BOUNDS = {
    FusedActivation.RELU: (0, math.inf),
    FusedActivation.RELU1: (-1, 1),
    FusedActivation.RELU6: (0, 6),
}
_SMOOTH = {FusedActivation.TANH: "Tanh", FusedActivation.SIGMOID: "Sigmoid"}


def clamp(x: Tensor, activation: int) -> Tensor:
    if activation == FusedActivation.NONE:
        return x
    if activation not in _BOUNDS:
        raise ValueError(f"{activation} is no fused activation")
    low, high = _BOUNDS[FusedActivation(activation)]
    if x.codes:
        steps = np.floor(np.abs([low, high]) / x.codes.scale + 0.5) * (-1, 1)
        low, high = np.clip(steps + x.codes.zero_point, 0, 255)
        return x if (low, high) == (0, 255) else x.move("Clip", low, high, shape=x.shape)
    if x.dtype.kind != "f":
        raise ValueError("TENSOR_INT32 takes no fused activation")
    return x.apply("Relu") if high == math.inf else x.apply("Clip", low, high)


def activate(x: Tensor, activation: int) -> Tensor:
    """For recurrent operations, which have two more."""
    if activation in _SMOOTH:
        return x.apply(_SMOOTH[FusedActivation(activation)])
    return clamp(x, activation)
