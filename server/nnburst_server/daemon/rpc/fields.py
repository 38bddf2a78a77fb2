"""Reads the fields that several services' messages share."""

from typing import Any, cast

from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import check_deadline


def deadline_of(message: Any) -> int | None:
    return check_deadline(message.deadline_ns) if message.HasField("deadline_ns") else None


def duration_of(message: Any) -> int | None:
    duration: int = message.duration_ns if message.HasField("duration_ns") else -1
    if duration < -1:
        raise InvalidArgumentError(f"a duration is -1 or more, not {duration}")
    return None if duration == -1 else duration


def config_of(request: Any) -> pb.ExecutionConfig:
    """Of a request to a method, or to its twin WithConfig."""
    if not isinstance(request, wire.PlainRequest):
        return cast(pb.ExecutionConfig, request.config)
    return pb.ExecutionConfig(
        measure_timing=request.measure_timing,
        loop_timeout_duration_ns=wire.loop_timeout_of(request),
    )
