"""Android's Neural Networks HAL in Python spelling. Times are nanoseconds."""

from nnburst_shared.clock import deadline_after
from nnburst_shared.errors import ErrorStatus
from nnburst_shared.types import (
    Argument,
    Capabilities,
    DeviceType,
    ExecutionPreference,
    OutputShape,
    Priority,
    Timing,
)

from ._burst import Burst, Execution
from ._connection import Connection, connect
from ._device import Device
from ._memory import Hold, Memory
from ._prepared_model import PreparedModel
from ._request import Request

__all__ = [
    "Argument",
    "Burst",
    "Capabilities",
    "Connection",
    "Device",
    "DeviceType",
    "ErrorStatus",
    "Execution",
    "ExecutionPreference",
    "Hold",
    "Memory",
    "OutputShape",
    "PreparedModel",
    "Priority",
    "Request",
    "Timing",
    "connect",
    "deadline_after",
]
