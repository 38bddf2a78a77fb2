"""Which batches of a model are to be tried, and whether they pass.

Unless its rows are shown to stay apart, its first batches are, and any that is larger than before.
"""

import threading
from collections.abc import Sequence
from importlib import import_module

import numpy as np

from nnburst_shared.contract.types import Array

from ...backends.rows import RowFindings
from ...statistics.counters import Counters
from ..loop.batcher import NativeBatcher

_FIRST_BATCHES = 8
_ANY_ROWS = 2**62
# Kernels add in another order for other shapes, and a deep model compounds the difference.
_ROUNDINGS = 32
_LEAST_TOLERANCE, _MOST_TOLERANCE = 2e-4, 0.25
_TF32_EPSILON = 2**-10

Outputs = Sequence[Array]


class BatchTrial:
    def __init__(
        self,
        findings: RowFindings,
        most_rows: int,
        is_on_cpu: bool,
        counters: Counters,
        batcher: NativeBatcher | None,
    ) -> None:
        self.unbatched_reason = findings.unbatched_reason
        self._most_rows = most_rows
        self._counters = counters
        self._batcher = batcher
        # A GPU may multiply float32 at a lower precision.
        self._epsilon = max(findings.epsilon, 0.0 if is_on_cpu else _TF32_EPSILON)
        self._lock = threading.Lock()
        self._batches_left = 0 if findings.are_apart else _FIRST_BATCHES
        self._tried_rows = most_rows if findings.are_apart else 0
        self._settle()

    def continue_from(self, earlier: "BatchTrial") -> None:
        """For the same graph with other weights. One more batch shows whether they matter."""
        if self._batches_left:
            self.unbatched_reason = self.unbatched_reason or earlier.unbatched_reason
            self._batches_left = max(1, earlier._batches_left)
            self._tried_rows = earlier._tried_rows
            self._settle()

    def rows_to_try(self, rows: int) -> int:
        """The size up to which a batch of these rows is to be tried now, or 0 if it need not be."""
        if self._trusted_rows == _ANY_ROWS:
            return 0
        rows = max(rows, self._batcher.declined_rows if self._batcher else 0)
        return min(2 * rows, self._most_rows) if rows > self._trusted_rows else 0

    def compare(
        self, names: Sequence[str], alone: Sequence[Outputs], together: Sequence[Outputs]
    ) -> None:
        """Takes the outputs of each of a batch's calls."""
        for at, name in enumerate(names):
            expected, found = ([outputs[at] for outputs in side] for side in (alone, together))
            if not _agree(expected, found, self._epsilon):
                self.fail(f"its output {name!r} was not the same in a trial batch as alone")

    def count(self, rows: int) -> None:
        """After the comparisons for `rows_to_try`."""
        with self._lock:
            self._batches_left = max(0, self._batches_left - 1)
            self._tried_rows = max(self._tried_rows, rows)
            self._settle()

    def fail(self, reason: str) -> None:
        with self._lock:
            self.unbatched_reason = self.unbatched_reason or reason
            self._settle()

    def _settle(self) -> None:
        rows = _ANY_ROWS if self._tried_rows >= self._most_rows else self._tried_rows
        self._trusted_rows = 0 if self._batches_left or self.unbatched_reason else rows
        self._counters.unbatched_reason = self.unbatched_reason
        if self._batcher:
            most_rows = 0 if self.unbatched_reason else self._most_rows
            self._batcher.set_limits(most_rows, self._trusted_rows)


def _agree(alone: Sequence[Array], together: Sequence[Array], epsilon: float) -> bool:
    if [array.shape for array in alone] != [array.shape for array in together]:
        return False
    expected, found = (np.concatenate([a.ravel() for a in side]) for side in (alone, together))
    if not (own := epsilon_of(expected)):
        return np.array_equal(expected, found)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    expected, found = expected.astype(wide), found.astype(wide)
    # A result near zero has the rounding of the larger numbers that it was made from.
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    usual = float(np.median(sizes)) if sizes.size else 0.0
    tolerance = min(max(_ROUNDINGS * max(epsilon, own), _LEAST_TOLERANCE), _MOST_TOLERANCE)
    with np.errstate(all="ignore"):
        return np.allclose(found, expected, tolerance, tolerance * usual, equal_nan=True)


def epsilon_of(array: Array) -> float:
    """0 for a type that is exact."""
    try:
        return float(import_module("ml_dtypes").finfo(array.dtype).eps)
    except ValueError:
        return 0.0
