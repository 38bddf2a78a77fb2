"""A kernel with its arguments."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import pyopencl as cl

from nnburst_shared.contract.elements import round_up

from ...contexts.activations import Activation
from ...tensors import TensorHandle

LARGEST_GROUPS = {"elementwise": 128, "window": 128, "reduction": 64, "product": 256}
"""For the kernels of each file. A device or a kernel may allow less."""
_INT, _FLOAT = struct.Struct("i").pack, struct.Struct("f").pack


class KernelName(NamedTuple):
    """Shapes are arguments and never defines, so a new shape compiles nothing."""

    file: str
    function: str
    defines: tuple[tuple[str, int], ...] = ()


class WorkGroups(NamedTuple):
    """A number of whole work groups, for a kernel that gives each group one piece of work."""

    number: int


class Kernel(NamedTuple):
    code: cl.Kernel
    group_size: int
    """Fixed when it is built, since some runtimes compile again for every size."""


def activation_arguments(activation: Activation) -> tuple[int, float, float]:
    return int(activation.function), float(activation.a), float(activation.b)


class Launch:
    """A tensor argument is two in the kernel: its buffer and its offset."""

    def __init__(
        self,
        kernel: Kernel,
        threads: tuple[int, ...],
        arguments: Sequence[TensorHandle | int | float],
    ) -> None:
        self.tensors: list[tuple[int, TensorHandle]] = []
        self._kernel, group_size = kernel
        first = threads[0] * group_size if isinstance(threads, WorkGroups) else threads[0]
        self._threads = (round_up(first, group_size), *threads[1:])
        self._group = (group_size, 1, 1)[: len(threads)]
        position = 0
        for argument in arguments:
            if isinstance(argument, TensorHandle):
                self.tensors.append((position, argument))
                position += 2
            else:
                packed = _FLOAT(argument) if isinstance(argument, float) else _INT(argument)
                self._kernel.set_arg(position, packed)
                position += 1

    def point_at_storage(self) -> None:
        """Needed whenever a tensor's storage has changed."""
        for position, tensor in self.tensors:
            buffer, offset = tensor.location
            self._kernel.set_arg(position, buffer)
            self._kernel.set_arg(position + 1, _INT(offset))

    def submit(self, queue: cl.CommandQueue) -> None:
        cl.enqueue_nd_range_kernel(queue, self._kernel, self._threads, self._group)
