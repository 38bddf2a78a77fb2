"""Waiting on a mailbox word, and deciding when polling pays."""

import os
from typing import Protocol

try:
    from . import _polling
except ImportError:
    _BUILT = False
else:
    _BUILT = True

ASLEEP, CAUGHT, CHANGED = range(3)
"""How a wait ends: marked asleep; the change came while polling; it was found without polling."""
NO_RIVAL = -1
_FREE_MISSES = 2
_LONGEST_PAUSE = 256


def is_available() -> bool:
    return _BUILT and os.environ.get("NNBURST_POLLING") != "0"


class Word(Protocol):
    """A sequence number that one process publishes and another waits on."""

    def publish(self, sequence: int, /) -> bool:
        """Stores `sequence`, and says whether the waiter needs a byte on the socket."""

    def read(self) -> int: ...

    def wait(self, seen: int, window_ns: int, rival_fd: int, /) -> int:
        """Polls for a value other than `seen`, but not while `rival_fd` is readable."""


class _PlainWord:
    """Without atomics the waiter always sleeps, and the socket orders the writes."""

    def __init__(self, memory: memoryview) -> None:
        self._words = memory.cast("I")

    def publish(self, sequence: int, /) -> bool:
        self._words[0] = sequence << 1
        return True

    def read(self) -> int:
        return self._words[0] >> 1

    def wait(self, seen: int, window_ns: int, rival_fd: int, /) -> int:
        return ASLEEP


def word_at(memory: memoryview, polling: bool) -> Word:
    return _polling.Word(memory) if polling else _PlainWord(memory)


class Waiter:
    """Polls a word while that pays. After repeated misses it pauses, twice as long each time."""

    __slots__ = ("_misses", "_pause", "_wait", "_window_ns")

    def __init__(self, word: Word, window_ns: int) -> None:
        self._wait = word.wait
        self._window_ns = window_ns
        self._misses = 0
        self._pause = 0

    def wait(self, seen: int, rival_fd: int) -> int:
        if self._pause:
            self._pause -= 1
            return self._wait(seen, 0, NO_RIVAL)
        outcome = self._wait(seen, self._window_ns, rival_fd)
        if outcome == CAUGHT:
            self._misses >>= 1
        else:
            self._misses = min(self._misses + 1, 16)
            self._pause = min(1 << self._misses >> _FREE_MISSES + 1, _LONGEST_PAUSE)
        return outcome
