"""Whether a batch's numbers differ from those of lone calls only by rounding. No I/O."""

from collections.abc import Sequence
from importlib import import_module

import numpy as np

from nnburst_shared.contract.elements import is_foreign
from nnburst_shared.contract.types import Array

# Kernels add in another order for other shapes, and a deep model compounds the difference.
_ROUNDINGS = 32
_LEAST_TOLERANCE, _MOST_TOLERANCE = 2e-4, 0.25
TF32_EPSILON = 2**-10


def agree(alone: Sequence[Array], together: Sequence[Array], epsilon: float) -> bool:
    if [array.shape for array in alone] != [array.shape for array in together]:
        return False
    expected, found = (np.concatenate([a.ravel() for a in side]) for side in (alone, together))
    if not (own := epsilon_of(expected)):
        return np.array_equal(expected, found)
    if expected.itemsize < 4:
        expected, found = expected.astype(np.float32), found.astype(np.float32)
    # A result near zero has the rounding of the larger numbers that it was made from.
    usual = _median_size(expected)
    tolerance = min(max(_ROUNDINGS * max(epsilon, own), _LEAST_TOLERANCE), _MOST_TOLERANCE)
    with np.errstate(all="ignore"):
        return np.allclose(found, expected, tolerance, tolerance * usual, equal_nan=True)


def _median_size(numbers: Array) -> float:
    """Without np.median, which is several times slower and may overflow."""
    if not (sizes := np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])).size:
        return 0.0
    # A mask may fill most of a result with one huge number, so the largest counts once.
    count = 1 + np.count_nonzero(sizes < sizes.max())
    sizes.partition(middle := count // 2)
    return float(sizes[middle]) / 2 + float(sizes[: count - middle].max()) / 2


def epsilon_of(array: Array) -> float:
    """0 for a type that is exact."""
    library = import_module("ml_dtypes") if is_foreign(array.dtype) else np
    try:
        return float(library.finfo(array.dtype).eps)
    except ValueError:
        return 0.0
