"""Waiting on a mailbox word, and deciding when polling pays."""

import os
import time
from typing import Protocol

try:
    from . import _polling
except ImportError:
    _BUILT = False
else:
    _BUILT = True

ASLEEP, CAUGHT, CHANGED = range(3)
"""How a wait ends: marked asleep; the change came while polling; it was found without polling."""
_FREE_MISSES = 2
_LONGEST_PAUSE = 256


def is_available() -> bool:
    return _BUILT and os.environ.get("NNBURST_POLLING") != "0"


class Word(Protocol):
    """A sequence number that one process publishes and another waits on."""

    def publish(self, sequence: int, fields: bytes, /) -> bool:
        """Stores both and the time, and says whether the waiter needs a byte on the socket."""

    def read(self) -> int: ...

    def wait(self, seen: int, window_ns: int, /) -> int:
        """Polls for a value other than `seen`, then marks the word asleep."""


class _PlainWord:
    """Without atomics the waiter always sleeps, and the socket orders the writes."""

    def __init__(self, memory: memoryview) -> None:
        self._words = memory.cast("I")
        self._fields = memory[8:]
        self._time = memory[56:].cast("q")

    def publish(self, sequence: int, fields: bytes, /) -> bool:
        self._fields[: len(fields)] = fields
        self._time[0] = time.monotonic_ns()
        self._words[0] = sequence << 1
        return True

    def read(self) -> int:
        return self._words[0] >> 1

    def wait(self, seen: int, window_ns: int, /) -> int:
        return ASLEEP


def word_at(memory: memoryview, polling: bool) -> Word:
    return _polling.Word(memory) if polling else _PlainWord(memory)


class PollingBackoff:
    """Says how long the next wait should poll.

    After repeated misses polling pauses, twice as long each time. During a pause a wait polls only
    for `short_ns`, and a catch ends the pause. While `misses` is 0, a catch need not be recorded.
    """

    __slots__ = ("_full_ns", "_pause", "_short_ns", "misses", "window_ns")

    def __init__(self, full_ns: int, short_ns: int = 0) -> None:
        self.window_ns = self._full_ns = full_ns
        self.misses = 0
        self._short_ns = short_ns
        self._pause = 0

    def record(self, outcome: int) -> None:
        if outcome == CAUGHT:
            self.misses = 0 if self._pause else self.misses >> 1
            self._pause = 0
        elif self._pause:
            self._pause -= 1
        else:
            self.misses = min(self.misses + 1, 16)
            self._pause = min(1 << self.misses >> _FREE_MISSES + 1, _LONGEST_PAUSE)
        self.window_ns = self._short_ns if self._pause else self._full_ns
