"""The activation functions, numbered as in Arm's Compute Library."""

from enum import IntEnum
from typing import NamedTuple


class Function(IntEnum):
    NONE = 0
    """As an operator it writes nothing; fused into another, it changes nothing."""
    IDENTITY = 1
    LOGISTIC = 2
    TANH = 3
    """a tanh(bx)"""
    RELU = 4
    BOUNDED_RELU = 5
    """Within 0 and a."""
    LU_BOUNDED_RELU = 6
    """Within b and a."""
    LEAKY_RELU = 7
    SOFT_RELU = 8
    ELU = 9
    ABS = 10
    SQUARE = 11
    SQRT = 12
    LINEAR = 13
    """ax + b"""
    HARD_SWISH = 14
    SWISH = 15
    """x logistic(ax)"""
    GELU = 16
    HARD_SIGMOID = 17
    """ax + b, within 0 and 1. ONNX has it, and the Compute Library does not."""


class Activation(NamedTuple):
    function: Function = Function.NONE
    a: float = 0.0
    b: float = 0.0
