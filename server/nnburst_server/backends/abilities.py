"""What a program may do besides binding. `Program` has them all, with defaults that do nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.sizes import length_class
from nnburst_shared.contract.types import Array, ExecutionConfig, Interface, Shape
from nnburst_shared.system.gpu_sharing import GpuPlace

from ..statistics.counters import Counters
from ..tensors import TensorHandle, TensorInfo
from ..tensors.weights import WeightFile
from .environment import Environment, Load
from .rows import RowAxes, RowFindings, misnamed_output
from .runner import Runner, RunnerOutputs


class Batching:
    interface: Interface
    batches_at_once = 0
    """How many batches should overlap. 0: as many as the thread budget allows."""
    device_queues = 0
    """How many batches the C loop may overlap on the device. 0 for a program on the CPU."""
    rounds_shapes = False
    """Whether batches, lone calls included, should run at a few sizes only."""

    def runner(
        self, inputs: Sequence[str], outputs: RunnerOutputs, config: ExecutionConfig
    ) -> Runner | None:
        """For batches and `state`. None has the worker copy the inputs, and `bind` them."""
        return None

    def length_class(self, length: int) -> int:
        return length_class(length)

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


class OwnState:
    is_irreplaceable = False
    """Whether loading it anew would lose something, such as its place in seeded random numbers."""

    def with_own_state(self) -> Self:
        """For a model with state, returns a program for one client. It runs one call at a time."""
        raise NotImplementedError

    def reset(self) -> None:
        """Returns a program from `with_own_state` to its first state."""


class Updating:
    updates_in_place = False

    def stage_weights(self, file: WeightFile) -> Callable[[int], None] | None:
        """With `updates_in_place`: checks them, and gets them ready while runs go on.

        Returns what puts them in place, or None for `with_weights`. That is called with the name's
        new version, while Python runs none of the program's calls.
        """
        return None

    def with_weights(self, weights: Mapping[str, Array], environment: Environment) -> Self:
        """For `update`: a new program with these weights. This one goes on unchanged."""
        raise InvalidArgumentError("only ONNX and .pt2 models can be updated; publish a new file")

    def take_over_state(self, earlier: Self) -> None:
        """After `with_weights`: both programs are from `with_own_state`, for the same client."""


class FollowingLoad:
    def follow_load(self, load: Load) -> None:
        """Called a few times a second while the model is in use, as its bindings go on running."""

    def release_memory(self) -> None:
        """Called when the worker has been idle for a while. A call may start at any moment."""


class Sleeping:
    def count_gpu_memory(self, counters: Counters) -> None:
        """Called before `status` reads the counters."""


class Caching:
    def compile(self) -> bytes:
        """For a compilation cache: whatever makes preparing this model again quicker."""
        return b""


class DeviceBuffers:
    def create_buffer(self, info: TensorInfo) -> TensorHandle | None:
        """A driver buffer in the device's own memory, if `bind` takes handles of its factory."""
        return None

    def map_buffer(self, info: TensorInfo, place: GpuPlace) -> TensorHandle | None:
        """The same, in a client's memory on the GPU."""
        return None
