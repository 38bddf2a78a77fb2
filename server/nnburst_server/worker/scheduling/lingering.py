"""Waits a moment for the callers of a batch, so that they join those who have waited meanwhile.

An eager pass on a GPU takes as long for one row as for many. Without this, callers that call back
to back would stay in two groups, and each group would pay for a pass.
"""

import os
from collections.abc import Callable, Sequence
from time import monotonic

from ..channel.end import Channel

_BATCHES_AFTER_A_MISS = 16


class Lingering:
    def __init__(self) -> None:
        self._batches_to_skip = 0

    def wait(self, channels: Sequence[Channel], seconds: float, gather: Callable[[], None]) -> None:
        """`gather` takes the calls that have come."""
        if self._batches_to_skip:
            self._batches_to_skip -= 1
            return
        until, missing = monotonic() + seconds, list(channels)
        while missing and monotonic() < until:
            missing = [channel for channel in missing if not channel.has_call()]
            gather()
            os.sched_yield()
        if 2 * len(missing) > len(channels):  # They do other work between their calls.
            self._batches_to_skip = _BATCHES_AFTER_A_MISS
