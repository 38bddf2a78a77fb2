"""The 16-bit arithmetic that defines QUANTIZED_LSTM, on int64 arrays."""

import math
from typing import Any

import numpy as np

from nnburst_shared.contract.types import Array

ONE = 32767
"""With 15 fractional bits."""


def saturate(x: Any, bits: int = 16) -> Array:
    limited: Array = np.clip(x, -(1 << bits - 1), (1 << bits - 1) - 1)
    return limited


def shift(x: Array, bits: Any) -> Array:
    """Divides by 2**bits. Ties go away from zero."""
    rounded: Array = np.sign(x) * ((np.abs(x) + ((1 << bits) >> 1)) >> bits)
    return rounded


def multiply(x: Array, mantissa: Any, right_shift: Any) -> Array:
    """By mantissa * 2**(-31 - right_shift), rounding twice as Android does."""
    high = ((x << np.maximum(-right_shift, 0)) * mantissa + (1 << 30)) >> 31
    return shift(high, np.clip(right_shift, 0, 62))


def rescale(x: Array, factor: float) -> Array:
    fraction, exponent = math.frexp(factor)
    return multiply(x, round(fraction * 2**31), -exponent)


def sigmoid(x: Array) -> Array:
    """From 12 fractional bits to 15."""
    positive = saturate(2 * _reciprocal(_exp(-np.abs(x), 12)))
    return np.select([x > 0, x < 0], [positive, ONE - positive], 1 << 14)


def tanh(x: Array, fractional_bits: int) -> Array:
    magnitude = saturate(4 * (_reciprocal(_exp(-np.abs(x), fractional_bits - 1)) - 8192))
    signed: Array = np.sign(x) * magnitude
    return signed


def _times(a: Array, b: Array | int) -> Array:
    return saturate(np.right_shift(a * b + (1 << 14), 15))


def _exp(a: Array, bits: int) -> Array:
    """Of negative values: a polynomial over a quarter, and a factor for each bit beyond."""
    quarter = 1 << bits - 2
    rest: Array = (a & quarter - 1) - quarter
    x = (rest << 15 - bits) + 4096
    square = _times(x, x)
    cube, fourth = _times(square, x), _times(square, square)
    higher = shift(_times(shift(fourth, 2) + cube, 10923) + square, 1)
    y = saturate(28918 + _times(x + higher, 28918))
    for power in range(-2, 16 - bits):
        factor = round(32768 * math.exp(-(2.0**power)))
        y = np.where(np.right_shift(rest - a, bits + power) & 1, _times(y, factor), y)
    return y


def _reciprocal(e: Array) -> Array:
    """2 / (1 + e) with 13 fractional bits, by Newton's method."""
    half = (e + 32768) >> 1
    x = 23130 + _times(half, -15420)
    for _ in range(3):
        x = x + saturate(4 * _times(x, 8192 - _times(half, x)))
    return x
