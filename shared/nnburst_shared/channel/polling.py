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


class Waiter:
    """Polls a word while that pays. After repeated misses it pauses, twice as long each time.

    During a pause it polls only for `glance_ns`, and a catch then ends the pause.
    """

    __slots__ = ("_glance_ns", "_misses", "_pause", "_wait", "_window_ns")

    def __init__(self, word: Word, window_ns: int, glance_ns: int = 0) -> None:
        self._wait = word.wait
        self._glance_ns = glance_ns
        self._window_ns = window_ns
        self._misses = 0
        self._pause = 0

    def wait(self, seen: int) -> int:
        """Returns ASLEEP, which is false, unless the word has changed."""
        if self._pause:
            if (outcome := self._wait(seen, self._glance_ns)) == CAUGHT:
                self._misses = self._pause = 0
            else:
                self._pause -= 1
            return outcome
        outcome = self._wait(seen, self._window_ns)
        if outcome == CAUGHT:
            self._misses >>= 1
        else:
            self._misses = min(self._misses + 1, 16)
            self._pause = min(1 << self._misses >> _FREE_MISSES + 1, _LONGEST_PAUSE)
        return outcome
