"""Deadlines: absolute nanoseconds on CLOCK_BOOTTIME, or None."""

import time
from functools import partial
from numbers import Real

from ..contract.errors import ErrorStatus, InvalidArgumentError, MissedDeadlineError

_LATEST = 2**63 - 1
# Waits take their timeouts in narrower types. No caller tells this from forever.
_LONGEST_WAIT = 1e8

now = partial(time.clock_gettime_ns, time.CLOCK_BOOTTIME)


def deadline_after(timeout: float | None) -> int | None:
    """The deadline that lies `timeout` seconds ahead."""
    if timeout is None:
        return None
    if not isinstance(timeout, float | int | Real) or not timeout >= 0:
        raise InvalidArgumentError(f"timeout must be None or seconds from 0 up, not {timeout!r}")
    return now() + int(min(timeout, _LONGEST_WAIT) * 1e9)


def check_deadline(deadline: int | None) -> int | None:
    """Refuses a deadline that is malformed or past; turns the HAL's -1 into None."""
    if deadline is None or deadline == -1:
        return None
    if not isinstance(deadline, int) or not 0 <= deadline <= _LATEST:
        raise InvalidArgumentError(
            f"a deadline is an int64 of nanoseconds on CLOCK_BOOTTIME, not {deadline!r}"
        )
    if deadline <= now():
        raise MissedDeadlineError(
            "the deadline passed before the call began",
            status=ErrorStatus.MISSED_DEADLINE_PERSISTENT,
        )
    return deadline


def seconds_left(deadline: int | None, at_most: float = _LONGEST_WAIT) -> float:
    """How long a wait may last; 0 once the deadline has passed."""
    if deadline is None:
        return at_most
    return max(0.0, min(at_most, (deadline - now()) / 1e9))


def check_keep(seconds: object) -> float:
    if isinstance(seconds, bool) or not (isinstance(seconds, Real) and float(seconds) >= 0):
        raise InvalidArgumentError(f"keep is a number of seconds, such as 600, not {seconds!r:.80}")
    return float(seconds)
