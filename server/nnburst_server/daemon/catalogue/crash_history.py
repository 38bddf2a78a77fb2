"""Makes a caller that keeps crashing a worker wait, so that the model's other callers get to run.

A crash counts against a caller only if its call was running alone. No I/O.
"""

from collections.abc import Hashable
from typing import NamedTuple

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 10.0
_FORGET_SECONDS = 60.0


class _Record(NamedTuple):
    crashes: int
    latest: float


class CrashHistory:
    def __init__(self) -> None:
        self._records: dict[Hashable, _Record] = {}

    def is_empty(self, now: float) -> bool:
        return not self._recent(now)

    def record(self, caller: Hashable, now: float) -> None:
        recent = self._recent(now)
        crashes = recent[caller].crashes if caller in recent else 0
        self._records = recent | {caller: _Record(crashes + 1, now)}

    def seconds_to_wait(self, caller: Hashable, now: float) -> float:
        """A first crash costs nothing. The wait doubles with each further one."""
        crashes, latest = self._records.get(caller, (0, 0.0))
        if crashes < 2:
            return 0.0
        wait = min(_FIRST_WAIT_SECONDS * 2.0 ** min(crashes - 2, 32), _LONGEST_WAIT_SECONDS)
        return max(0.0, latest + wait - now)

    def _recent(self, now: float) -> dict[Hashable, _Record]:
        return {key: r for key, r in self._records.items() if now - r.latest < _FORGET_SECONDS}
