"""QUANTIZED_LSTM. Float arithmetic misses its cell state by several steps."""

import math
from typing import Any

import numpy as np

from nnburst_shared.contract.types import Array

from . import fixed_point as fixed
from .arguments import Stored, floats

_GATE_BITS = 12


def step(x: Stored, h: Stored, c: Stored, **given: Any) -> list[Array]:
    cell_bits = -round(math.log2(c.scale))
    if not 3 <= cell_bits <= 15:
        raise ValueError(f"c must have a scale from 2**-15 to 2**-3, not {c.scale}")
    batch, units = c.codes.shape
    floats("x", x.codes, batch, -1)
    floats("h", h.codes, batch, -1 if given["projection"] else units)

    def wide(name: str, *shape: int) -> Array:
        if not given[name]:
            raise ValueError(f"{name} needs a value, since its fellows have one")
        floats(name, given[name].codes, *shape)
        widened: Array = given[name].codes.astype(np.int64)
        return widened

    def product(name: str, source: Stored) -> Array:
        centred = source.codes.astype(np.int64) - source.zero_point
        return centred @ wide(name, units, centred.shape[1]).T

    def gate(name: str, cell: Array) -> Array:
        """The sum before the nonlinearity, with 12 fractional bits."""
        norm, bias = given[f"norm_{name}"], wide(f"bias_{name}", units)
        scale = given[f"scale_{name}"] if norm else 2.0**-_GATE_BITS
        if not scale > 0:
            raise ValueError(f"scale_{name} must be positive")
        terms = [
            ("weights", product(f"weights_{name}", x) + (0 if norm else bias), x.scale),
            ("recurrent", product(f"recurrent_{name}", h), h.scale),
        ]
        if given.get(f"peephole_{name}"):
            terms.append(("peephole", wide(f"peephole_{name}", units) * cell, c.scale))
        total = np.zeros_like(cell)
        for stem, term, source_scale in terms:
            factor = np.float32(source_scale) * np.float32(given[f"{stem}_{name}"].scale)
            total = fixed.saturate(total + fixed.rescale(term, float(factor / np.float32(scale))))
        return _normalise(total, wide(f"norm_{name}", units), norm.scale, bias) if norm else total

    cell = c.codes.astype(np.int64)
    forget = fixed.sigmoid(gate("forget", cell))
    admit = fixed.sigmoid(gate("input", cell)) if given["weights_input"] else fixed.ONE - forget
    fresh = admit * fixed.tanh(gate("cell", cell), _GATE_BITS)
    cell = fixed.saturate(fixed.shift(forget * cell, 15) + fixed.shift(fresh, 30 - cell_bits))
    cell = _limit(cell, given["cell_clip"] / c.scale)
    hidden = fixed.sigmoid(gate("output", cell)) * fixed.tanh(cell, cell_bits)
    hidden_scale, hidden_zero = given["hidden_scale"], given["hidden_zero_point"]
    # Android subtracts this zero point.
    output = fixed.saturate(fixed.rescale(hidden, 2.0**-30 / hidden_scale) - hidden_zero, 8)
    if projection := given["projection"]:
        width = h.codes.shape[1]
        sums = (output + hidden_zero) @ wide("projection", width, units).T
        if given["projection_bias"]:
            sums += wide("projection_bias", width)
        steps = fixed.rescale(sums, projection.scale * hidden_scale / h.scale)
        output = fixed.saturate(_limit(steps, given["projection_clip"] / h.scale) + h.zero_point, 8)
    return [output, cell, output]


def _normalise(z: Array, weights: Array, scale: float, bias: Array) -> Array:
    mean = np.trunc(z.mean(1, keepdims=True) * 1024).astype(np.int64)
    variance = np.floor(z.var(1, keepdims=True))
    variance = np.where(variance < 1, max(1, int(10000 * scale)), variance)
    right_shift = np.maximum(0, 12 - (31 - np.frexp(variance)[1].astype(np.int64)) // 2)
    mantissa = np.round(2.0 ** (31 + right_shift) / np.sqrt(variance)).astype(np.int64)
    standard = fixed.multiply(1024 * z - mean, mantissa, right_shift)
    shifted = fixed.shift(standard * weights + bias, 10)
    return fixed.saturate(fixed.rescale(shifted, 2**_GATE_BITS * scale))


def _limit(x: Array, bound: float) -> Array:
    return np.clip(x, -int(bound), int(bound)) if bound >= 1 else x
