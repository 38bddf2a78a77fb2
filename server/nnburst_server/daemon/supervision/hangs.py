"""Whether a worker is stuck. It counts ticks and not the clock, as the daemon may have paused."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...control.running_calls import OpenCall

# Time for a cancelled run to end, and for the report of a run that has ended to arrive.
_GRACE_SECONDS = 5.0
# Threads that wait for the GIL keep waking, so in a deadlock each of them uses a little.
_LEAST_SHARE_OF_A_CORE = 0.02
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class HangLimit(NamedTuple):
    seconds: float
    is_hard: bool
    """Whether it also applies to work for which somebody waits."""


class Signs(NamedTuple):
    is_responsive: bool
    is_loading: bool
    has_awaited_command: bool
    longest_run_seconds: float


class HangJudge:
    def __init__(self, pid: int, read_calls: Callable[[], Sequence[OpenCall]]) -> None:
        self._pid = pid
        self._read_calls = read_calls
        self._silent_seconds = self._unwanted_seconds = 0.0
        self._measured_seconds = 0.0
        self._cpu_ticks: Counter[str] = Counter()
        self._had_awaited_command = True
        self._first_in_line: set[OpenCall] | None = None

    def verdict(self, elapsed: float, limit: HangLimit, signs: Signs) -> str:
        """Why the worker must be killed, or "" if it may go on."""
        is_silent = not signs.is_responsive or (limit.is_hard and signs.is_loading)
        self._silent_seconds = self._silent_seconds + elapsed if is_silent else 0.0
        if signs.is_responsive:  # A command that comes later is not what keeps the worker busy.
            self._had_awaited_command = signs.has_awaited_command
        is_dormant = self._is_dormant(elapsed, limit.seconds)
        has_long_run = signs.longest_run_seconds > limit.seconds
        has_long_silence = self._silent_seconds > limit.seconds
        stuck = f"the worker was stuck for {limit.seconds:g} s"
        if limit.is_hard:
            # Loading may take any time, and hold the GIL, for as long as it does some work.
            is_stuck = is_dormant or has_long_run or (has_long_silence and not signs.is_loading)
            if signs.is_loading and has_long_silence:
                self._silent_seconds = elapsed  # Or it would count against the loaded model.
            return f"{stuck} (--hang-timeout)" if is_stuck else ""
        if is_dormant:
            return f"{stuck}, without answering or using the CPU"
        if not (has_long_run or has_long_silence):
            self._unwanted_seconds, self._first_in_line = 0.0, None
        elif self._is_wanted() or (self._had_awaited_command and signs.has_awaited_command):
            self._unwanted_seconds = 0.0
        else:
            self._unwanted_seconds += elapsed
        is_stuck = self._unwanted_seconds > min(_GRACE_SECONDS, limit.seconds)
        return f"{stuck}, on work that nobody waited for any more" if is_stuck else ""

    def _is_wanted(self) -> bool:
        calls = self._read_calls()
        if self._first_in_line is None:
            self._first_in_line = set(calls)
        if running := [call for call in calls if call.is_running]:
            return any(call.is_wanted for call in running)
        # An object's work between calls has no caller, but those in line may need it. Later ones
        # do not count, or a steady flow of them would keep a stuck worker for ever.
        return any(call.is_wanted for call in self._first_in_line.intersection(calls))

    def _is_dormant(self, elapsed: float, seconds: float) -> bool:
        """Whether each thread of a silent worker has hardly used the CPU in the last `seconds`."""
        if not self._silent_seconds:
            self._measured_seconds = 0.0
            return False
        if not self._measured_seconds:
            self._cpu_ticks = self._read_cpu_ticks()
        self._measured_seconds += elapsed
        if self._measured_seconds <= seconds:
            return False
        self._measured_seconds = 0.0
        used = self._read_cpu_ticks() - self._cpu_ticks
        return max(used.values(), default=0) < seconds * _TICKS_A_SECOND * _LEAST_SHARE_OF_A_CORE

    def _read_cpu_ticks(self) -> Counter[str]:
        """By thread. Those that have ended count as one."""
        process = Path(f"/proc/{self._pid}")
        used: Counter[str] = Counter()
        with suppress(OSError):
            for thread in (process / "task").iterdir():
                used[thread.name] = _read_ticks(thread)
        used["ended"] = _read_ticks(process) - used.total()
        return used


def _read_ticks(folder: Path) -> int:
    try:
        fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return 0
    return int(fields[11]) + int(fields[12])
