"""An exported program on an NVIDIA GPU."""

import logging
import os
import queue
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from nnburst_shared.contract.errors import DeviceUnavailableError, Error
from nnburst_shared.contract.types import Array, ExecutionConfig, Shape

from ...counters import Counters
from ...tensors import TensorHandle, TensorInfo
from .. import Binding, Program
from .analysis import can_be_captured
from .arrays import as_array
from .exported import Exported, engine_errors
from .pinning import Pin
from .tensors import CudaFactory, tensor_of

# While one stream computes, the other copies.
_STREAMS = 2
_MOST_SHAPES = 64
_capturing = threading.Lock()
_log = logging.getLogger(__name__)


def open_device(number: int) -> torch.device:
    if number >= (count := torch.cuda.device_count()):
        raise DeviceUnavailableError(
            f"PyTorch {torch.__version__} finds {count} CUDA devices, and so no cuda:{number}; "
            "install NVIDIA's driver and a CUDA build of PyTorch"
        )
    return torch.device("cuda", number)


class _CapturedGraph(NamedTuple):
    replayable: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


class _Stream:
    """Runs one execution at a time. Shapes that it sees twice become a CUDA graph."""

    def __init__(self, device: torch.device, captures: bool) -> None:
        self.stream = torch.cuda.Stream(device)
        self._captures = captures
        self._graphs: dict[tuple[Shape, ...], _CapturedGraph | None] = {}

    def launch(
        self, function: Exported, parts: Sequence[Sequence[torch.Tensor]]
    ) -> list[torch.Tensor]:
        """`parts` has, for each input, the tensors on the host whose rows make it up."""
        shapes = tuple(
            (sum(map(len, rows)), *rows[0].shape[1:]) if len(rows) > 1 else tuple(rows[0].shape)
            for rows in parts
        )
        is_repeated = shapes in self._graphs
        graph = self._graphs[shapes] = self._graphs.pop(shapes, None)
        if len(self._graphs) > _MOST_SHAPES:
            del self._graphs[next(iter(self._graphs))]
        inputs = (
            graph.inputs
            if graph
            else [
                torch.empty(shape, dtype=rows[0].dtype, device=function.device)
                for shape, rows in zip(shapes, parts, strict=True)
            ]
        )
        for whole, rows in zip(inputs, parts, strict=True):
            if len(rows) > 1:
                torch._foreach_copy_(whole.split([len(part) for part in rows]), rows, True)
            else:
                whole.copy_(rows[0], non_blocking=True)
        if not graph and is_repeated and self._captures:
            graph = self._graphs[shapes] = self._capture(function, inputs)
        if not graph:
            return function(inputs)
        graph.replayable.replay()
        return graph.outputs

    def _capture(self, function: Exported, inputs: list[torch.Tensor]) -> _CapturedGraph | None:
        # A stream's graphs never run at once, so they share their working memory.
        pool = next((graph.replayable.pool() for graph in self._graphs.values() if graph), None)
        replayable = torch.cuda.CUDAGraph()
        try:
            function(inputs)  # Each thread sets up its libraries on first use, which no graph may.
            with _capturing:
                replayable.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    return _CapturedGraph(replayable, inputs, function(inputs))
                finally:
                    replayable.capture_end()
        except torch.OutOfMemoryError:
            self._graphs.clear()
        except RuntimeError as error:
            self._captures = False
            _log.info("the model runs eagerly, since it cannot be captured: %r", str(error))
        return None


class CudaProgram(Program):
    batches_at_once = _STREAMS

    def __init__(self, function: Exported, device: str, counters: Counters) -> None:
        self.interface = function.interface
        self.placement = {device: function.operators}
        self._function = function
        self._device = device
        self._counters = counters
        self._streams: queue.LifoQueue[_Stream] = queue.LifoQueue()
        # Capturing runs the model extra times, which state would notice.
        is_plain = not (self.interface.is_stateful or function.has_numbers)
        captures = is_plain and can_be_captured(function.module)
        for _ in range(_STREAMS):
            self._streams.put(_Stream(function.device, captures))
        torch.cuda.synchronize(function.device)

    def with_own_state(self) -> Program:
        return CudaProgram(self._function.with_own_state(), self._device, self._counters)

    def row_mixing(self) -> str:
        return self._function.row_mixing()

    def reset(self) -> None:
        self._function.reset()
        torch.cuda.synchronize(self._function.device)

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        self._function.check_shapes({name: handle.info.shape for name, handle in inputs.items()})
        with torch.cuda.device(self._function.device):
            return _CudaBinding(self, inputs, outputs)

    def create_buffer(self, info: TensorInfo) -> TensorHandle:
        buffer = TensorHandle(CudaFactory(self._function.device), info)
        buffer.allocate()
        return buffer

    def run_batch(self, bindings: Sequence[Binding]) -> Sequence[Array] | None:
        members = [binding for binding in bindings if isinstance(binding, _CudaBinding)]
        parts = list(zip(*(member.inputs for member in members), strict=True))
        rows = sum(map(len, parts[0]))
        specs = zip(self.interface.inputs, parts, strict=True)
        self._function.check_shapes({spec.name: (rows, *p[0].shape[1:]) for spec, p in specs})
        return self.run(parts, members[0].wanted, [])

    def run(
        self,
        parts: Sequence[Sequence[torch.Tensor]],
        wanted: Sequence[int],
        targets: Sequence[torch.Tensor],
    ) -> Sequence[Array] | None:
        stream = self._streams.get()
        try:
            with self._function.in_order, engine_errors("the model failed"), stream.stream:
                outputs = stream.launch(self._function, parts)
                results = [outputs[position] for position in wanted]
                fits = [t.shape for t in targets] == [r.shape for r in results]
                ends = (*parts, targets) if fits else parts
                self._counters.bytes_copied += sum(t.nbytes for e in ends for t in e if t.is_cpu)
                if not fits:
                    self._counters.bytes_copied += sum(result.nbytes for result in results)
                    return [as_array(result.cpu()) for result in results]
                for target, result in zip(targets, results, strict=True):
                    target.copy_(result, non_blocking=True)
                stream.stream.synchronize()
                return None
        except Error:
            _exit_if_broken(stream.stream)
            raise
        finally:
            self._streams.put(stream)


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
        self.inputs = list(map(tensor_of, inputs.values()))
        self.wanted = [
            i for i, spec in enumerate(program.interface.outputs) if spec.name in outputs
        ]
        self._targets = list(map(tensor_of, handles))

    def run(self) -> Sequence[Array] | None:
        return self._program.run([[tensor] for tensor in self.inputs], self.wanted, self._targets)


def _exit_if_broken(stream: torch.cuda.Stream) -> None:
    """After a fault on the GPU every later call fails too. Only a new process helps."""
    try:
        stream.synchronize()
    except RuntimeError as error:
        _log.error("the CUDA context is broken: %r", str(error))
        os._exit(os.EX_SOFTWARE)
