"""Arithmetic, comparisons, activations and conversions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nnburst_shared.graph.types import DTYPES, FusedActivation

from ..activation import clamp
from ..net import FLOAT, Tensor
from ..quantisation import codes_of


def _unary(operator: str, x: Tensor, **attributes: Any) -> Tensor:
    return x.real.apply(operator, **attributes)


def _binary(operator: str, a: Tensor, b: Tensor) -> Tensor:
    return a.real.apply(operator, b.real)


def _compare(operator: str, a: Tensor, b: Tensor) -> Tensor:
    a, b = (x.cast(np.int32) if x.dtype == bool else x.real for x in (a, b))
    return a.apply(operator, b, dtype=bool)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == FLOAT:
        return a / b
    # Integers floor, and a zero divisor gives 0. A float64 quotient floors exactly.
    quotient = (a.cast(np.float64) / b.cast(np.float64)).apply("Floor")
    zero = a.net.constant(0, np.float64)
    return b.apply("Equal", 0, dtype=bool).where(zero, quotient).cast(np.int32)


def _prelu(x: Tensor, alpha: Tensor) -> Tensor:
    x, alpha = x.real, alpha.real
    if (shape := np.broadcast_shapes(x.shape, alpha.shape)) != x.shape:
        x = x.apply("Expand", x.net.indices(shape), shape=shape)
    return x.apply("PRelu", alpha)


def _select(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return mask.where(a.expect("a", *mask.shape).real, b.expect("b", *mask.shape).real)


def _cast(x: Tensor) -> Tensor:
    """Takes codes for numbers, whatever their scale."""
    [result] = x.net.results
    dtype, codes = DTYPES[result.type], codes_of(result)
    if dtype == np.float16:
        return x.cast(np.float16).cast(FLOAT)
    if not codes:
        return x.meaning(None).cast(dtype)
    return (x if x.codes else x.apply("Clip", 0, 255).cast(dtype)).meaning(codes)


TABLE: dict[str, Callable[..., Tensor]] = {
    "ADD": partial(_binary, "Add"),
    "SUB": partial(_binary, "Sub"),
    "MUL": partial(_binary, "Mul"),
    "DIV": _divide,
    "MAXIMUM": partial(_binary, "Max"),
    "MINIMUM": partial(_binary, "Min"),
    "POW": partial(_binary, "Pow"),
    "PRELU": _prelu,
    "EQUAL": partial(_compare, "Equal"),
    "NOT_EQUAL": lambda a, b: _compare("Equal", a, b).apply("Not"),
    "GREATER": partial(_compare, "Greater"),
    "GREATER_EQUAL": partial(_compare, "GreaterOrEqual"),
    "LESS": partial(_compare, "Less"),
    "LESS_EQUAL": partial(_compare, "LessOrEqual"),
    "LOGICAL_AND": partial(_binary, "And"),
    "LOGICAL_OR": partial(_binary, "Or"),
    "LOGICAL_NOT": partial(_unary, "Not"),
    "SELECT": _select,
    "ABS": partial(_unary, "Abs"),
    "NEG": partial(_unary, "Neg"),
    "EXP": partial(_unary, "Exp"),
    "LOG": partial(_unary, "Log"),
    "SIN": partial(_unary, "Sin"),
    "SQRT": partial(_unary, "Sqrt"),
    "RSQRT": lambda x: _unary("Sqrt", x).apply("Reciprocal"),
    "FLOOR": partial(_unary, "Floor"),
    "RELU": partial(clamp, activation=FusedActivation.RELU),
    "RELU1": partial(clamp, activation=FusedActivation.RELU1),
    "RELU6": partial(clamp, activation=FusedActivation.RELU6),
    "LOGISTIC": partial(_unary, "Sigmoid"),
    "TANH": partial(_unary, "Tanh"),
    "ELU": partial(_unary, "Elu"),
    "HARD_SWISH": partial(_unary, "HardSwish"),
    "DEQUANTIZE": lambda x: x,
    "QUANTIZE": lambda x: x,
    "CAST": _cast,
}
