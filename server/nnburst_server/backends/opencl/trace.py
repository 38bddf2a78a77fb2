"""Records the kernels that a run of nodes needs for one set of shapes. No I/O."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nnburst_shared.contract.errors import past_limit
from nnburst_shared.contract.types import Array, Shape

from ...contexts.activations import Activation
from ...tensors import TensorHandle
from .launch import KernelName

# Kernels index with int, and round a range up to whole groups.
_MOST_ELEMENTS = 2**31 - 2**16


@dataclass(eq=False)
class DeviceValue:
    """A float32 tensor on the device, or a table of int32 or float32."""

    shape: Shape
    parent: "DeviceValue | None" = None
    offset: int = 0
    handle: TensorHandle | None = None
    """Set from the start for inputs and constants. The plan finds storage for the rest."""
    table: Array | None = None
    is_output: bool = False

    def __post_init__(self) -> None:
        if self.size > _MOST_ELEMENTS:
            raise past_limit("elements in an OpenCL tensor", self.size, _MOST_ELEMENTS)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def root(self) -> "DeviceValue":
        return self.parent.root if self.parent else self

    @property
    def is_movable(self) -> bool:
        """Whether the value shares no storage, and its storage has yet to be chosen."""
        root = self.root
        return root.size == self.size and not root.handle and not root.is_output

    def view(self, shape: Shape) -> "DeviceValue":
        return DeviceValue(shape, self)


class KernelCall(NamedTuple):
    """A call of a kernel, or of the context's operator for an Activation."""

    kernel: KernelName | Activation
    threads: tuple[int, ...]
    arguments: tuple[DeviceValue | int | float, ...]


class Trace:
    def __init__(self, opset: int, compute_units: int, on_host: dict[str, Array]) -> None:
        self.opset = opset
        self.compute_units = compute_units
        self.on_host = on_host
        """The constants and inputs that decide shapes."""
        self.values: dict[str, DeviceValue] = {}
        self.known: dict[str, Array] = {}
        """Outputs that follow from shapes alone."""
        self.calls: list[KernelCall] = []

    def call(
        self,
        kernel: KernelName | Activation,
        threads: tuple[int, ...],
        *arguments: DeviceValue | float,
    ) -> None:
        if all(threads):
            self.calls.append(KernelCall(kernel, threads, arguments))

    def table(self, content: Array) -> DeviceValue:
        return DeviceValue(content.shape, table=content)
