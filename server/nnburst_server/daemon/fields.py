"""Reads the fields that several services' messages share."""

from typing import Any

from nnburst_shared.clock import check_deadline


def deadline_of(message: Any) -> int | None:
    return check_deadline(message.deadline_ns) if message.HasField("deadline_ns") else None
