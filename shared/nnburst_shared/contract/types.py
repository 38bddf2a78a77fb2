"""Canonical types: what wire messages become at the boundary."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
PadValue = int | float | str

UNKNOWN = -1
"""An extent that is not known yet."""
NO_TOKEN = -1
"""The token of a pool that the driver must not cache."""

FEATURE_LEVELS = range(5, 9)
CONFIG_LEVEL = 8
"""The feature level that brings hints and the WithConfig methods."""
LEVEL_OF_VERSION = dict(enumerate(FEATURE_LEVELS, start=1))


class DeviceType(IntEnum):
    OTHER = 1
    CPU = 2
    GPU = 3
    ACCELERATOR = 4


class ExecutionPreference(IntEnum):
    LOW_POWER = 0
    FAST_SINGLE_ANSWER = 1
    SUSTAINED_SPEED = 2


class Priority(IntEnum):
    LOW = 0
    MEDIUM = 1
    HIGH = 2


class PerformanceInfo(NamedTuple):
    exec_time: float
    power_usage: float


@dataclass(frozen=True)
class Capabilities:
    relaxed_scalar: PerformanceInfo
    relaxed_tensor: PerformanceInfo
    operand_performance: dict[int, PerformanceInfo]
    if_performance: PerformanceInfo
    while_performance: PerformanceInfo


class Quantisation(NamedTuple):
    """real = (stored - zero_point) * scale"""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. -1 is an open extent; a `shape` of None, an open rank."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    dimension_names: tuple[str, ...] = ()
    optional: bool = False
    quantisation: Quantisation | None = None
    value_type: str = ""
    """For a sequence, map or optional, its type in ONNX's notation."""
    is_shape_a_hint: bool = False
    """Whether a call may have another shape than `shape`. The engine then judges it."""


COMMON_STATE = "common_state"
"""In `engine_json`: names this loading of a model whose calls advance a state of all clients."""


class Interface(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    is_stateful: bool = False
    feature_level: int = FEATURE_LEVELS[0]
    """The lowest that has all its operations."""
    metadata_json: str = ""
    engine_json: str = ""


class Hint(NamedTuple):
    token: int
    value: bytes


class ExtensionPrefix(NamedTuple):
    name: str
    prefix: int


@dataclass(frozen=True)
class PrepareOptions:
    """All that, with content and device, tells one loaded model from another."""

    threads: int = 0
    options_json: str = ""
    signature: str = ""
    hints: tuple[Hint, ...] = ()
    extension_name_to_prefix: tuple[ExtensionPrefix, ...] = ()
    max_batch: int = 1
    data_path: str = ""
    """In a worker, the file that holds the tensors of `options_json`."""
    state: tuple[tuple[str, str], ...] = ()
    """Patterns of outputs, each with that of the inputs which they become."""
    pad: tuple[tuple[str, PadValue], ...] = ()


class ExecutionConfig(NamedTuple):
    measure: bool = False
    loop_timeout: int | None = None
    hints: tuple[Hint, ...] = ()
    extension_name_to_prefix: tuple[ExtensionPrefix, ...] = ()


class Pool(NamedTuple):
    name: str
    size: int
    buffer: int = 0
    """The token of the driver buffer that it is, if it is one."""


class Argument(NamedTuple):
    """A region of one of a request's pools, with whatever is known of the tensor's shape."""

    pool_index: int
    offset: int = 0
    length: int = 0
    dimensions: Shape | None = None
    padding: int = 0


class Invocation(NamedTuple):
    """All of an execution that can be repeated. An argument of None has no value."""

    inputs: tuple[Argument | None, ...]
    outputs: tuple[Argument | None, ...]
    pools: tuple[Pool, ...]
    tokens: tuple[int, ...]
    config: ExecutionConfig = ExecutionConfig()
    growable_outputs: bool = False
    reshapable_inputs: bool = False


class OutputShape(NamedTuple):
    dimensions: Shape
    is_sufficient: bool
    length: int


class Timing(NamedTuple):
    """Nanoseconds, or -1 where not measured."""

    time_on_device_ns: int = -1
    time_in_driver_ns: int = -1


class ExecutionResult(NamedTuple):
    output_shapes: tuple[OutputShape, ...]
    timing: Timing = Timing()
