"""Reads the fields that several services' messages share."""

from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.system.clock import check_deadline


def deadline_of(message: Any) -> int | None:
    return check_deadline(message.deadline_ns) if message.HasField("deadline_ns") else None


def duration_of(message: Any) -> int | None:
    duration: int = message.duration_ns if message.HasField("duration_ns") else -1
    if duration < -1:
        raise InvalidArgumentError(f"a duration is -1 or more, not {duration}")
    return None if duration == -1 else duration
