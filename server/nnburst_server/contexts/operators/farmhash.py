"""FarmHash's Fingerprint64, of many messages of one length at once. All arithmetic is mod 2**64."""

import numpy as np

from nnburst_shared.contract.types import Array

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_SEED = 81
_Pair = tuple[Array, Array]


class _Messages:
    def __init__(self, rows: Array) -> None:
        self._rows = rows
        self.length = rows.shape[1]

    def word(self, at: int, size: int = 8) -> Array:
        """A negative position counts from the end."""
        start = at % self.length
        column = np.ascontiguousarray(self._rows[:, start : start + size]).view(f"<u{size}")
        return column.ravel().astype(np.uint64)

    def filled(self, value: int) -> Array:
        return np.full(len(self._rows), value % 2**64, np.uint64)


def fingerprint64(rows: Array) -> Array:
    """`rows` are bytes, at least four in each."""
    m = _Messages(rows)
    factor = m.filled(_K2 + 2 * m.length)
    if m.length < 8:
        return _blend(m.length + (m.word(0, 4) << 3), m.word(-4, 4), factor)
    if m.length <= 16:
        a, b = m.word(0) + _K2, m.word(-8)
        return _blend(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
    if m.length > 64:
        return _long(m)
    a, b = m.word(0) * (_K1 if m.length <= 32 else _K2), m.word(8)
    c, d = m.word(-8) * factor, m.word(-16) * _K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _blend(y, a + _rotate(b + _K2, 18) + c, factor)
    if m.length <= 32:
        return z
    e, f = m.word(16) * factor, m.word(24)
    g, h = (y + m.word(-32)) * factor, (z + m.word(-24)) * factor
    return _blend(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _long(m: _Messages) -> Array:
    """Whole blocks of 64 bytes, and then the last 64."""
    y = m.filled(_SEED * _K1 + 113)
    x, z = m.filled(_SEED * _K2) + m.word(0), _fold(y * _K2 + 113) * _K2
    v = w = m.filled(0), m.filled(0)
    factor, weight = m.filled(_K1), 1
    for at in *range(0, m.length - 64, 64), -64:
        if at < 0:
            factor, weight = factor + ((z & 0xFF) << 1), 9
            first = w[0] + ((m.length - 1) & 63)
            v = v[0] + first, v[1]
            w = first + v[0], w[1]
        x = (_rotate(x + y + v[0] + m.word(at + 8), 37) * factor) ^ (w[1] * weight)
        y = _rotate(y + v[1] + m.word(at + 48), 42) * factor + v[0] * weight + m.word(at + 40)
        z = _rotate(z + w[0], 33) * factor
        v = _absorb(m, at, v[1] * factor, x + w[0])
        w = _absorb(m, at + 32, z + w[1], y + m.word(at + 16))
        x, z = z, x
    return _blend(
        _blend(v[0], w[0], factor) + _fold(y) * _K0 + z, _blend(v[1], w[1], factor) + x, factor
    )


def _absorb(m: _Messages, at: int, a: Array, b: Array) -> _Pair:
    first, last = a + m.word(at), m.word(at + 24)
    total = first + m.word(at + 8) + m.word(at + 16)
    return total + last, _rotate(b + first + last, 21) + _rotate(total, 44) + first


def _rotate(words: Array, bits: int) -> Array:
    return (words >> bits) | (words << 64 - bits)


def _fold(words: Array) -> Array:
    folded: Array = words ^ (words >> 47)
    return folded


def _blend(u: Array, v: Array, factor: Array) -> Array:
    blended: Array = _fold((v ^ _fold((u ^ v) * factor)) * factor) * factor
    return blended
