"""The backend contract. A package adds a backend under the entry-point group `nnburst.backends`.

Backends are imported only in workers. They report failure by raising an nnburst error; any other
exception becomes GENERAL_FAILURE.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from nnburst_shared.contract.errors import DeviceUnavailableError, InvalidArgumentError
from nnburst_shared.contract.options import decode_options
from nnburst_shared.contract.types import (
    Array,
    DeviceType,
    ExecutionConfig,
    Interface,
    PrepareOptions,
    TensorSpec,
)

from ..contexts import Capabilities
from ..contexts.cpu import CpuContext
from ..native import NativeCall
from ..tensors import TensorHandle
from .abilities import Batching, Caching, DeviceBuffers, FollowingLoad, OwnState, Sleeping, Updating
from .environment import Environment, Load
from .rows import RowAxes, RowFindings
from .runner import Runner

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


class Binding(ABC):
    """A request bound to the engine. It runs many times, one run at a time."""

    @abstractmethod
    def run(self) -> Sequence[Array] | None:
        """Writes every output to its handle and returns None, or returns them all in order."""

    def cancel(self) -> None:  # noqa: B027 (optional)
        """Called from another thread to end a run early. The binding never runs again."""

    def native_call(self) -> NativeCall | None:
        """The same run as a function of nnburst's C library, for the backends that have one."""
        return None


class Program(Batching, OwnState, Updating, FollowingLoad, Sleeping, Caching, DeviceBuffers, ABC):
    """A prepared model of tensors. Several of its bindings may run at once."""

    interface: Interface
    placement: Mapping[str, int] = {}
    """How many nodes each device runs."""

    def call_engine(self, function: str) -> object:
        """Calls a function of the engine that is no execution. The result has JSON's types."""
        raise InvalidArgumentError(f"this model's engine has no function {function!r}")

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
