"""An exported program on an NVIDIA GPU."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_int64
from functools import partial

import torch

from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.sizes import next_half_step, next_power_of_two
from nnburst_shared.contract.types import Array, ExecutionConfig, Shape
from nnburst_shared.system.gpu_sharing import GpuPlace

from ...native import NativeCall
from ...statistics.counters import Counters
from ...tensors import TensorHandle, TensorInfo
from ...tensors.weights import WeightFile
from .. import Binding, Environment, Program, gpu_memory
from ..capture_gate import gate
from ..rows import RowAxes, RowFindings
from ..runner import Runner, RunnerOutputs, Stack, Value
from .analysis import can_be_captured
from .arrays import as_tensor
from .cuda_native import NativeModel
from .cuda_queue import CudaQueue, copy_all
from .exported import Exported, engine_errors
from .pinning import Pin, PinnedFiles
from .queue_pool import QueuePool
from .recorder import CAN_CAPTURE
from .residence import Residence
from .tensors import CudaFactory, tensor_of

# While one queue computes, another copies, and the callers of the third make their next calls.
_QUEUES = 3
_SHORTEST_LENGTH = 16
# Up to this length a batch's time hardly depends on it, so all such requests share a batch.
_SHORTEST_CLASS = 64
# With more work, the GPU limits a model and padding costs. With less, Python and each batch do.
_HEAVY_WORK = 50_000_000
_MOST_EXACT_ROWS = 8
# An update of more is copied straight from the host, while the model waits.
_MOST_STAGED_BYTES = 256 << 20
_log = logging.getLogger(__name__)


class CudaProgram(Program):
    device_queues = _QUEUES
    updates_in_place = True

    def __init__(
        self,
        function: Exported,
        device: str,
        residence: Residence,
        counters: Counters,
        pool: QueuePool | None = None,
    ) -> None:
        """Programs with state capture nothing, so all clients of a model can share its `pool`."""
        self.interface = function.interface
        self.placement = {device: function.operators}
        self.function = function
        self._is_heavy = function.work > _HEAVY_WORK
        # Where Python is the limit, a third batch would only wait for the GIL.
        self.batches_at_once = _QUEUES if self._is_heavy else 2
        self._device = device
        self.residence = residence
        self.counters = counters
        # Capturing runs the model extra times, which state would notice.
        is_plain = not (self.interface.is_stateful or function.has_numbers)
        captures = is_plain and CAN_CAPTURE and can_be_captured(function.module)
        self.rounds_shapes = captures
        self.pool = pool or QueuePool(residence, _QUEUES, captures)
        self._updates = PinnedFiles(2)  # The driver's two files take turns.

    def with_weights(self, weights: Mapping[str, Array], environment: Environment) -> "CudaProgram":
        with self.residence.at_work(), gate, engine_errors("cannot take the new weights"):
            function = self.function.with_weights(weights)
        return CudaProgram(function, self._device, self.residence, environment.counters)

    def stage_weights(self, file: WeightFile) -> Callable[[int], None] | None:
        with self.residence.at_work(), gate, engine_errors("cannot take the new weights"):
            weights = file.arrays(self._updates.map(file.path) if file.is_recycled else None)
            if not (pairs := self.function.targets_of(weights)):
                return None
            targets, sources = [t for t, _ in pairs], [as_tensor(array) for _, array in pairs]
            if sum(source.nbytes for source in sources) <= _MOST_STAGED_BYTES:
                sources = list(map(partial(_staged, is_pinned=file.is_recycled), targets, sources))
        return partial(self._overwrite, targets, sources)

    def take_over_state(self, earlier: Program) -> None:
        assert isinstance(earlier, CudaProgram)
        self.function.take_over_state(earlier.function)

    def with_own_state(self) -> "CudaProgram":
        with self.residence.at_work():
            function = self.function.with_own_state()
        return CudaProgram(function, self._device, self.residence, self.counters, self.pool)

    def count_gpu_memory(self, counters: Counters) -> None:
        if tenant := self.residence.tenant:
            tenant.count_in(counters)

    def follow_rows(self, axes: RowAxes) -> RowFindings:
        return self.function.follow_rows(axes)

    def rounded_extents(self, rows: int, lengths: Sequence[int]) -> tuple[int, Sequence[int]]:
        """So that a few graphs serve any traffic."""
        if not self.rounds_shapes:
            return rows, lengths
        longer = [
            next_half_step(n)
            if n > _SHORTEST_CLASS
            else next_power_of_two(max(n, _SHORTEST_LENGTH))
            for n in lengths
        ]
        is_exact = not rows or (self._is_heavy and rows <= _MOST_EXACT_ROWS)
        return rows if is_exact else next_half_step(rows), longer

    def takes_shapes(self, shapes: Mapping[str, Shape]) -> bool:
        try:
            self.function.check_shapes(shapes)
        except InvalidArgumentError:
            return False
        return True

    def length_class(self, length: int) -> int:
        return next_power_of_two(max(length, _SHORTEST_CLASS * (1 if self._is_heavy else 2)))

    def runner(
        self, inputs: Sequence[str], outputs: RunnerOutputs, config: ExecutionConfig
    ) -> Runner:
        return _CudaRunner(self, outputs)

    def reset(self) -> None:
        with self.residence.at_work():
            self.function.reset()

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        self.function.check_shapes({name: handle.info.shape for name, handle in inputs.items()})
        with torch.cuda.device(self.function.device):
            return _CudaBinding(self, inputs, outputs)

    def create_buffer(self, info: TensorInfo) -> TensorHandle:
        return self.map_buffer(info, None)

    def map_buffer(self, info: TensorInfo, place: GpuPlace | None) -> TensorHandle:
        buffer = TensorHandle(CudaFactory(self.function.device, place), info)
        buffer.allocate()
        return buffer

    @contextmanager
    def queue(self) -> Iterator[CudaQueue]:
        """Lends a queue, and makes it the current one."""
        with gpu_memory.awake(self.residence.tenant), self.pool.take() as queue:
            try:
                with self.function.in_order, engine_errors("the model failed"), queue.stream:
                    yield queue
            except Error:
                _exit_if_broken(queue)
                raise

    def _overwrite(
        self, targets: list[torch.Tensor], sources: list[torch.Tensor], version: int
    ) -> None:
        with self.residence.at_work(), gate, self.pool.paused():
            copy_all(targets, sources, True)
            torch.cuda.current_stream().synchronize()
            self.pool.version.value = version


class _CudaRunner(Runner):
    def __init__(self, program: CudaProgram, outputs: RunnerOutputs) -> None:
        self._program = program
        self._read, self._kept = map(program.function.output_positions, outputs)

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        return self.run_stacked({name: Stack([value]) for name, value in feeds.items()})

    def split(self, kept: Value, places: Sequence[tuple[slice, ...]]) -> list[Value]:
        with self._program.residence.at_work():
            return [kept[place].clone() for place in places]

    def run_stacked(self, stacks: Mapping[str, Stack]) -> Sequence[Value]:
        program, function = self._program, self._program.function
        function.check_shapes(shapes := {name: stack.shape for name, stack in stacks.items()})
        with program.queue() as queue:
            outputs = queue.launch(function, list(stacks.values()), tuple(shapes.values()))
            kept = [outputs[position].clone() for position in self._kept]
            read = queue.finish([outputs[position] for position in self._read])
        parts = (part for stack in stacks.values() for part in stack.parts)
        uploaded = sum(part.nbytes for part in parts if not torch.is_tensor(part))
        program.counters.bytes_copied += uploaded + sum(result.nbytes for result in read)
        return [*read, *kept]


class _CudaBinding(Binding):
    def __init__(
        self,
        program: CudaProgram,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
    ) -> None:
        self._program = program
        handles = [handle for handle in outputs.values() if handle]
        self._pins = [Pin(h.array) for h in (*inputs.values(), *handles) if h.target == "cpu"]
        tensors = list(map(tensor_of, inputs.values()))
        self._stacks = [Stack([tensor]) for tensor in tensors]
        self._shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        self._wanted = program.function.output_positions(outputs)
        self._targets = list(map(tensor_of, handles))
        self._uploaded = sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)

    def run(self) -> Sequence[Array] | None:
        program, targets = self._program, self._targets
        with program.queue() as queue:
            outputs = queue.launch(program.function, self._stacks, self._shapes)
            results = [outputs[position] for position in self._wanted]
            if fits := [t.shape for t in targets] == [r.shape for r in results]:
                for target, result in zip(targets, results, strict=True):
                    target.copy_(result, non_blocking=True)
            arrays = queue.finish([] if fits else results)
        downloaded = [target for target in targets if target.is_cpu] if fits else results
        program.counters.bytes_copied += self._uploaded + sum(t.nbytes for t in downloaded)
        return None if fits else arrays

    def native_call(self) -> NativeCall | None:
        program = self._program
        if not program.pool.is_shared_with_loop:
            return None
        queues = [queue.in_loop for queue in program.pool.queues]
        inputs, tenant = len(program.interface.inputs), program.residence.tenant
        address = tenant.address if tenant else None
        model = NativeModel(queues, inputs, address, program.pool.version, retained=self)
        return NativeCall(None, model, c_int64(1), program.interface, batch_engine="run_cuda")


def _staged(target: torch.Tensor, source: torch.Tensor, is_pinned: bool) -> torch.Tensor:
    """The source, in a form that takes only a moment to copy while the model waits."""
    if is_pinned and (source.dtype, source.stride()) == (target.dtype, target.stride()):
        return source
    return torch.empty_like(target).copy_(source, non_blocking=True)


def _exit_if_broken(queue: CudaQueue) -> None:
    """After a fault on the GPU every later call fails too. Only a new process helps."""
    try:
        queue.stream.synchronize()
    except RuntimeError as error:
        _log.error("the CUDA context is broken: %r", str(error))
        os._exit(os.EX_SOFTWARE)
