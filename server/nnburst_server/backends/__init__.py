"""The backend contract. A package adds a backend under the entry-point group `nnburst.backends`.

Backends are imported only in workers. They report failure by raising an nnburst error; any other
exception becomes GENERAL_FAILURE.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract.errors import DeviceUnavailableError, InvalidArgumentError
from nnburst_shared.contract.options import decode_options
from nnburst_shared.contract.types import (
    Array,
    DeviceType,
    ExecutionConfig,
    Interface,
    PrepareOptions,
    Shape,
    TensorSpec,
)

from ..contexts import Capabilities
from ..contexts.cpu import CpuContext
from ..counters import Counters
from ..native import NativeCall
from ..tensors import FactoryRegistry, TensorHandle, TensorInfo
from .rows import RowAxes, RowFindings, misnamed_output
from .runner import Runner, RunnerOutputs
from .sizes import next_half_step

_SHORTEST_CLASS = 8

__all__ = [
    "Backend",
    "Binding",
    "DeviceInfo",
    "DeviceType",
    "Environment",
    "Interface",
    "Load",
    "ModelFile",
    "Program",
    "RowAxes",
    "RowFindings",
    "Runner",
    "TensorSpec",
]


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    type: DeviceType
    is_numbered: bool = False
    """Whether "name:1" and so on are further devices of its kind."""
    runs_onnx: bool = False
    """Whether it runs ONNX models. If so it runs HAL graphs too, which are lowered to ONNX."""
    extensions: tuple[str, ...] = ()
    """The names of the extensions whose hints the backend obeys."""


@dataclass(frozen=True)
class ModelFile:
    path: str
    label: str
    """What to call it in messages."""
    external_files: tuple[str, ...] = ()
    """Relative to `folder`."""
    compiled: bytes = field(default=b"", repr=False)
    """What `Program.compile` once returned for it, perhaps under another engine or processor."""
    folder: str = ""
    may_map_weights: bool = False
    """Whether the external files lie beside it, and are sure never to change."""


class Environment:
    """What the worker lends one model."""

    def __init__(self, cpu: CpuContext, most_threads: int = 0) -> None:
        self.cpu = cpu
        self.most_threads = most_threads
        """If the user has left the threads open, the most that `follow_load` will give. Else 0."""
        self.counters = Counters()
        self.depends_on: Callable[[str], None] = lambda path: None
        """Call it before reading a source file. Once that changes, new clients get a new model."""
        self.run_between_calls: Callable[[Callable[[], None]], None] = lambda job: job()
        """Has an executor do a job soon."""
        self.registry = FactoryRegistry()
        """Its memory managers are acquired while the model has a burst."""
        cpu.register_factories(self.registry)


class Load(NamedTuple):
    """How a model is being used at the moment."""

    threads: int
    """How many each run should take from now on."""
    gains_from_threads: bool
    """False if its runs are known to be as quick with one thread."""
    callers: int
    oldest_run_began: float
    """By time.monotonic. Every run that began before this has ended."""


class Binding(ABC):
    """A request bound to the engine. It runs many times, one run at a time."""

    @abstractmethod
    def run(self) -> Sequence[Array] | None:
        """Writes every output to its handle and returns None, or returns them all in order."""

    def cancel(self) -> None:  # noqa: B027 (optional)
        """Called from another thread to end a run early. The binding never runs again."""

    def batch_key(self) -> tuple[Hashable, int] | None:
        """With `joins_own_calls`: the kind of the call that is posted, and its rows."""
        return None

    def native_call(self) -> NativeCall | None:
        """The same run as a function of nnburst's C library, for the backends that have one."""
        return None


class Program(ABC):
    """A prepared model. Several of its bindings may run at once."""

    interface: Interface
    placement: Mapping[str, int] = {}
    """How many nodes each device runs."""

    batches_at_once = 0
    """How many batches should overlap. 0: as many as the thread budget allows."""
    device_queues = 0
    """How many batches the C loop may overlap on the device. 0 for a program on the CPU."""
    rounds_shapes = False
    """Whether batches, lone calls included, should run at a few sizes only."""
    has_state_for_each_client = False
    """Whether to call `with_own_state` although the interface has no state."""
    joins_own_calls = False
    """Whether it batches by `batch_key` and `run_together`, and not by stacking tensors."""
    is_irreplaceable = False
    """Whether loading it anew would lose something, such as its place in seeded random numbers."""

    def with_weights(self, weights: Mapping[str, Array], environment: Environment) -> "Program":
        """For `update`: a new program with these weights. This one goes on unchanged."""
        raise InvalidArgumentError("only ONNX and .pt2 models can be updated; publish a new file")

    def take_over_state(self, earlier: "Program") -> None:  # noqa: B027 (optional)
        """After `with_weights`: both programs are from `with_own_state`, for the same client."""

    def release_memory(self) -> None:  # noqa: B027 (optional)
        """Called when the worker has been idle for a while. A call may start at any moment."""

    def with_own_state(self) -> "Program":
        """For a model with state, returns a program for one client. It runs one call at a time."""
        raise NotImplementedError

    def reset(self) -> None:  # noqa: B027 (optional)
        """Returns a program from `with_own_state` to its first state."""

    def drop_state(self) -> None:  # noqa: B027 (optional)
        """Tells a program from `with_own_state` that its client has gone."""

    def run_together(self, bindings: Sequence[Binding]) -> bool:
        """If it returns True, each binding's next run gives its part of the result."""
        return False

    def follow_load(self, load: Load) -> None:  # noqa: B027 (optional)
        """Called a few times a second while the model is in use, as its bindings go on running."""

    def runner(
        self, inputs: Sequence[str], outputs: RunnerOutputs, config: ExecutionConfig
    ) -> Runner | None:
        """For batches and `state`. None has the worker copy the inputs, and `bind` them."""
        return None

    def length_class(self, length: int) -> int:
        """Requests whose padded extents are of one class share a batch."""
        return next_half_step(max(length, _SHORTEST_CLASS))

    def rounded_extents(self, rows: int, lengths: Sequence[int]) -> tuple[int, Sequence[int]]:
        """With `rounds_shapes`: the rows and padded lengths at which a batch should run."""
        return rows, lengths

    def takes_shapes(self, shapes: Mapping[str, Shape]) -> bool:
        """With `rounds_shapes`: if not, the batch runs at its own extents."""
        return True

    def row_mixing(self, row_axes: Mapping[str, int]) -> str:
        """What in it is seen to mix rows, if anything. A simple way to answer `follow_rows`."""
        return ""

    def follow_rows(self, axes: RowAxes) -> RowFindings:
        """Asked once, of a model that is to batch. The worker tries one that is left in doubt."""
        return RowFindings(self.row_mixing(axes.inputs) or misnamed_output(self.interface, axes))

    def call_engine(self, function: str) -> object:
        """Calls a function of the engine that is no execution. The result has JSON's types."""
        raise InvalidArgumentError(f"this model's engine has no function {function!r}")

    def compile(self) -> bytes:
        """For a compilation cache: whatever makes preparing this model again quicker."""
        return b""

    def create_buffer(self, info: TensorInfo) -> TensorHandle | None:
        """A driver buffer in the device's own memory, if `bind` takes handles of its factory."""
        return None

    @abstractmethod
    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        """Takes the inputs that have values and the outputs that are wanted.

        The handles are on the CPU, driver buffers aside. An output has one if its shape follows
        from the inputs', and it fits its region.
        """


class Backend(ABC):
    last_resort = False
    """Whether to ask this backend last, because its format has no mark to tell it by."""

    @abstractmethod
    def devices(self) -> Sequence[DeviceInfo]: ...

    def capabilities(self, device: str, cpu: CpuContext) -> Capabilities:
        """For `nnburst status`. Raises DeviceUnavailableError if the device cannot be used."""
        return cpu.capabilities if device == "cpu" else {}

    def release_caches(self) -> None:  # noqa: B027 (optional)
        """Called after a model has been unloaded, and when the worker has been idle for a while."""

    @abstractmethod
    def supports(self, head: bytes) -> bool:
        """Whether a file that starts with these bytes is in this backend's format."""

    @abstractmethod
    def prepare(
        self, file: ModelFile, device: str, options: PrepareOptions, environment: Environment
    ) -> Program:
        """`options.threads` is at least 1. It is for a program that does not `follow_load`."""


def engine_options(options: PrepareOptions) -> dict[str, Any]:
    """The options by name. Their tensors lie in memory that the daemon shares."""
    path = options.data_path
    data = np.memmap(path, np.uint8, "c") if path else np.empty(0, np.uint8)
    return decode_options(options.options_json, data)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise DeviceUnavailableError(
            f"{purpose} needs {error.name}; in nnburst's folder, run pip install '.[{extra}]'"
        ) from None
