"""Which batches of a model are to be tried, and whether they pass.

Unless its rows are shown to stay apart, its first batches are, and any that is larger than before.
"""

import threading
from collections.abc import Sequence

from nnburst_shared.contract.types import Array

from ...backends.rows import RowFindings
from ...statistics.counters import Counters
from ..handling.rounding import TF32_EPSILON, agree
from ..loop.batcher import NativeBatcher

_FIRST_BATCHES = 8
_ANY_ROWS = 2**62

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
        self._epsilon = max(findings.epsilon, 0.0 if is_on_cpu else TF32_EPSILON)
        self._lock = threading.Lock()
        self._are_apart = findings.are_apart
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

    def try_again(self) -> None:
        """The same, for weights that are replaced in place."""
        if not self._are_apart:
            with self._lock:
                self._batches_left = max(1, self._batches_left)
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
            if not agree(expected, found, self._epsilon):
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
