"""How many runs each of a driver's workers has under way, in memory that they all share."""

import fcntl
import mmap
from contextlib import suppress
from time import monotonic

import numpy as np

from ...control import DEMAND_TABLE_BYTES

# A worker that is busy writes its row several times in this span. An older row is a dead one's.
_FRESH_SECONDS = 1.0
_ROW = np.dtype([("runs", np.float64), ("time", np.float64)])


class DemandTable:
    def __init__(self, descriptor: int) -> None:
        self._rows = np.frombuffer(mmap.mmap(descriptor, DEMAND_TABLE_BYTES), _ROW)
        # The kernel takes the lock on a row away from a worker that has died.
        for row in range(len(self._rows)):
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, row)
                break
        self._own = row

    def exchange(self, runs: float) -> float:
        """Takes this worker's number of runs, and returns that of all workers."""
        rows, now = self._rows, monotonic()
        rows[self._own] = runs, now
        return float(rows["runs"][rows["time"] > now - _FRESH_SECONDS].sum())
