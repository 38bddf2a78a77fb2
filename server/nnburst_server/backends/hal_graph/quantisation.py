"""Between an operand's stored values and those that operations work on.

Within a lowered graph float16 is float32, and every 8-bit code is unsigned: the engine's kernels
for signed weights overflow on processors without VNNI.
"""

import numpy as np

from nnburst_shared.contract.types import Array
from nnburst_shared.graph.types import DTYPES, QUANTISED_TYPES, Operand

from .net import FLOAT, Codes, Tensor

_SIGN_BIT = 128
# The engine rounds ties to even, and the HAL away from zero. A scale this much smaller moves ties
# outward, by more than float32 rounding and far less than a step.
TIES_AWAY = 1 - 2**-21


def codes_of(operand: Operand) -> Codes | None:
    if operand.type not in QUANTISED_TYPES:
        return None
    offset = _SIGN_BIT if DTYPES[operand.type] == np.int8 else 0
    return Codes(_scale(operand), operand.zero_point + offset, offset)


def enter(stored: Tensor, operand: Operand) -> Tensor:
    if stored.dtype == np.int8:
        stored = stored.cast(np.uint8).apply("BitwiseXor", _SIGN_BIT)
    elif stored.dtype == np.float16:
        stored = stored.cast(FLOAT)
    return stored.meaning(codes_of(operand))


def leave(tensor: Tensor, operand: Operand) -> Tensor:
    if DTYPES[operand.type] == np.int8:
        tensor = tensor.apply("BitwiseXor", _SIGN_BIT)
    return tensor.cast(DTYPES[operand.type])


def convert(tensor: Tensor, operand: Operand) -> Tensor:
    """The same real values, in an operand's quantisation if it has one."""
    if not (codes := codes_of(operand)):
        return tensor.real
    if tensor.codes == codes:
        return tensor
    dtype = np.dtype(np.uint8) if codes.offset else DTYPES[operand.type]
    zero_point = tensor.net.constant(codes.zero_point, dtype)
    quantised = tensor.real.apply(
        "QuantizeLinear", codes.scale * TIES_AWAY, zero_point, dtype=dtype
    )
    return quantised.meaning(codes)


def dequantise_array(stored: Array, operand: Operand) -> Array:
    if operand.type not in QUANTISED_TYPES:
        return stored
    real: Array = (stored.astype(FLOAT) - operand.zero_point) * _scale(operand)
    return real


def store_array(values: Array, operand: Operand, are_codes: bool) -> Array:
    dtype = DTYPES[operand.type]
    if operand.type in QUANTISED_TYPES and not are_codes:
        steps = np.rint(values / np.float32(operand.scale * TIES_AWAY)) + operand.zero_point
        values = np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype, copy=False)


def _scale(operand: Operand) -> float | Array:
    if not operand.channel_scales:
        return operand.scale
    later_axes = len(operand.dimensions) - 1 - operand.channel_dim
    return np.array(operand.channel_scales, FLOAT).reshape(-1, *[1] * later_axes)
