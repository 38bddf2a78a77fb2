"""A model's sessions, whose threads follow the load.

A session with threads serves a lone caller. For many callers, or for runs too small to gain from
threads, a small model gets a second session without any. A large one has its threads paused.
Runs on many cores contend for a session's locks and reference counts, which slows them by a sixth.
So a tiny model gets a session for each executor. Sharing one among a few gains nothing.
"""

from collections.abc import Callable
from ctypes import c_int64, c_void_p
from math import inf
from time import monotonic

from ...system.processes import resident_bytes
from .. import Load
from .c_session import CSession

_TINY_MODEL_BYTES = 2 << 20
# A tiny file may compute large constants, which every session would hold.
_BYTES_FOR_EACH, _BYTES_TO_SPARE = 4 << 20, 16 << 20
# Opening takes a core from the calls, and an update may soon replace all sessions.
_OPENING_SECONDS_IN_A_TICK = 0.01


class Sessions:
    """`open_another` takes a number of threads. It is None if one session must serve all."""

    def __init__(
        self,
        first: CSession,
        threads: int,
        most_threads: int,
        executors: int,
        open_another: Callable[[int], CSession] | None,
        model_bytes: int,
    ) -> None:
        self.current = first
        """For runs in Python."""
        self.of_executor = (c_void_p * executors)(*[first.address] * executors)
        """For runs in C."""
        self.uses_threads = c_int64(threads > 1)
        self._most_threads = most_threads
        self._open_another = open_another
        self._bytes_left = _BYTES_TO_SPARE if model_bytes <= _TINY_MODEL_BYTES else -inf
        self._with_threads = first if threads > 1 else None
        self._without = [] if threads > 1 else [first]
        self._retired: list[tuple[float, object]] = []

    @property
    def all(self) -> list[CSession]:
        return [session for session in (self._with_threads, *self._without) if session]

    def follow_load(self, load: Load) -> None:
        self._retired = [entry for entry in self._retired if entry[0] >= load.oldest_run_began]
        earlier = self.all
        if self._most_threads or not self._with_threads:
            self._choose(load)
        if gone := [session for session in earlier if session not in self.all]:
            self._retired.append((monotonic(), gone))  # A run in C may still be using them.

    def _choose(self, load: Load) -> None:
        if not self._open_another:
            if self._with_threads:
                pool = self._with_threads.pool
                pool.resume() if load.threads > 1 else pool.pause()
                self.uses_threads.value = load.threads > 1
        elif load.threads > 1:
            self._with_threads = self._with_threads or self._open_another(self._most_threads)
            self._use([self._with_threads], uses_threads=True)
        else:
            self._use(self._enough_without(load.callers, self._open_another), uses_threads=False)
            if not load.gains_from_threads:
                self._with_threads = None

    def _enough_without(
        self, callers: int, open_another: Callable[[int], CSession]
    ) -> list[CSession]:
        wanted = min(len(self.of_executor), 2 * callers) if callers > 1 else 1
        until = monotonic() + _OPENING_SECONDS_IN_A_TICK
        while not self._without or (
            len(self._without) < wanted and self._bytes_left > 0 and monotonic() < until
        ):
            before = resident_bytes()
            self._without.append(open_another(1))
            self._bytes_left += _BYTES_FOR_EACH - max(0, resident_bytes() - before)
        return self._without

    def _use(self, sessions: list[CSession], uses_threads: bool) -> None:
        self.current, self.uses_threads.value = sessions[0], uses_threads
        for executor in range(len(self.of_executor)):
            self.of_executor[executor] = sessions[executor % len(sessions)].address
