"""LSH_PROJECTION."""

import numpy as np

from nnburst_shared.contract.types import Array

from .arguments import Stored, floats
from .farmhash import fingerprint64

_SPARSE_DEPRECATED, _DENSE, _SPARSE = 1, 2, 3


def lsh_projection(salts: Stored, x: Stored, weights: Stored | None, kind: int) -> list[Array]:
    hashes, width = salts.codes.shape
    if kind not in (_SPARSE_DEPRECATED, _DENSE, _SPARSE) or width > 32:
        raise ValueError(f"it takes kind 1, 2 or 3 and up to 32 bits, not {kind} and {width}")
    count = len(x.codes)
    rows = np.ascontiguousarray(x.codes).reshape(count, -1).view(np.uint8)
    prefixes = salts.codes.astype("<f4").reshape(-1, 1).view(np.uint8)
    messages = np.hstack([prefixes.repeat(count, 0), np.tile(rows, (len(prefixes), 1))])
    signed = fingerprint64(messages).view(np.int64).astype(np.float64).reshape(-1, count)
    if weights:
        signed *= floats("weights", weights.codes, count)
    bits = signed.sum(1) > 0
    if kind == _DENSE:
        return [bits]
    packed = bits.reshape(hashes, width) @ (1 << np.arange(width)[::-1])
    return [packed + (np.arange(hashes) << width if kind == _SPARSE else 0)]
