"""Android's Neural Networks HAL in Python spelling. Times are nanoseconds."""

from nnburst_shared.contract.errors import ErrorStatus
from nnburst_shared.contract.types import (
    Argument,
    Capabilities,
    DeviceType,
    ExecutionPreference,
    OutputShape,
    Priority,
    Timing,
)
from nnburst_shared.graph.types import (
    FusedActivation,
    Lifetime,
    Location,
    Model,
    Operand,
    OperandType,
    Operation,
    OperationType,
    PaddingScheme,
    Subgraph,
)
from nnburst_shared.system.clock import deadline_after

from ._buffer import Buffer
from ._builder import ModelBuilder
from ._building import showing_progress
from ._burst import Burst, Execution
from ._connection import Connection, connect
from ._device import Cache, Device, Role
from ._executions import ReusableExecution
from ._fence import Fence
from ._memory import Hold, Memory
from ._operands import tensor
from ._prepared_model import PreparedModel
from ._request import Request
from ._sources import FollowedName, ModelSource, PythonObject, ServedName, resolve_source

__all__ = [
    "Argument",
    "Buffer",
    "Burst",
    "Cache",
    "Capabilities",
    "Connection",
    "Device",
    "DeviceType",
    "ErrorStatus",
    "Execution",
    "ExecutionPreference",
    "Fence",
    "FollowedName",
    "FusedActivation",
    "Hold",
    "Lifetime",
    "Location",
    "Memory",
    "Model",
    "ModelBuilder",
    "ModelSource",
    "Operand",
    "OperandType",
    "Operation",
    "OperationType",
    "OutputShape",
    "PaddingScheme",
    "PreparedModel",
    "Priority",
    "PythonObject",
    "Request",
    "ReusableExecution",
    "Role",
    "ServedName",
    "Subgraph",
    "Timing",
    "connect",
    "deadline_after",
    "resolve_source",
    "showing_progress",
    "tensor",
]
