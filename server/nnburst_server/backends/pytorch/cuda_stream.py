"""A CUDA stream, with the graphs that it has captured."""

import logging
import threading
from collections.abc import Sequence
from time import monotonic

import numpy as np
import torch

from nnburst_shared.contract.types import Array, Shape

from .. import cuda_driver
from ..runner import Stack, Value
from .arrays import as_array, as_tensor, numpy_dtype
from .cuda_native import CapturedGraph, NativeStream, can_launch
from .exported import Exported

_MOST_GRAPHS = 64
_MOST_SEEN_SHAPES = 1024
# After a capture, the stream only runs calls for this many times as long.
_PAUSE_AFTER_CAPTURE = 2
# Below this, stacking on the host is quicker than a transfer for each part.
_SMALL_PART_BYTES = 32 << 10
# A copy from memory that is not pinned blocks, and must not keep the GIL for long.
_LARGE_PART_BYTES = 8 << 20
_SMALL_RESULT_BYTES = 256 << 10
_LARGEST_PINNED_RESULT_BYTES = 64 << 20
_NUMPY_DTYPES = {kind: numpy_dtype(kind) for kind in (torch.float16, torch.float32, torch.int64)}

_capturing = threading.Lock()
_log = logging.getLogger(__name__)


class CudaStream:
    """Runs one execution at a time. Shapes that it sees twice become a CUDA graph."""

    def __init__(self, device: torch.device, captures: bool) -> None:
        self.stream = torch.cuda.Stream(device)
        self._handle = self.stream.cuda_stream
        self._captures = captures
        self._graphs: dict[tuple[Shape, ...], CapturedGraph] = {}
        self._seen: set[tuple[Shape, ...]] = set()
        self._no_capture_until = 0.0
        self.in_loop = NativeStream(self._handle)

    def launch(
        self, function: Exported, stacks: Sequence[Stack], shapes: tuple[Shape, ...]
    ) -> list[torch.Tensor]:
        """`shapes` are the stacks'. The next launch may overwrite the results."""
        if graph := self._graphs.pop(shapes, None):
            self._graphs[shapes], inputs = graph, graph.inputs
        else:
            inputs = [
                torch.empty(shape, dtype=dtype, device=function.device)
                for shape, dtype in zip(shapes, function.input_dtypes, strict=True)
            ]
        for whole, stack in zip(inputs, stacks, strict=True):
            if not _queue_rows(whole, stack, self._handle):
                _fill(whole, stack)
        if not graph and not (graph := self._capture_if_due(function, inputs, shapes)):
            return function(inputs)
        graph.replayable.replay()
        return graph.outputs

    def finish(self, results: Sequence[torch.Tensor]) -> list[Array]:
        """Waits for all of the stream's work, and returns copies of `results` on the host."""
        copies = [None if _is_small(result) else _start_download(result) for result in results]
        self.stream.synchronize()
        return [
            self._download_small(result) if copy is None else as_array(copy)
            for result, copy in zip(results, copies, strict=True)
        ]

    def _download_small(self, result: torch.Tensor) -> Array:
        array = np.empty(result.shape, _NUMPY_DTYPES[result.dtype])
        # A copy to memory that is not pinned has ended when the call returns.
        copy = cuda_driver.async_copier()
        has_failed = copy(array.ctypes.data, result.data_ptr(), array.nbytes, self._handle)
        return as_array(result.cpu()) if has_failed else array

    def _capture_if_due(
        self, function: Exported, inputs: list[torch.Tensor], shapes: tuple[Shape, ...]
    ) -> CapturedGraph | None:
        if len(self._seen) >= _MOST_SEEN_SHAPES:
            self._seen.clear()
        is_repeated, began = shapes in self._seen, monotonic()
        self._seen.add(shapes)
        if not (self._captures and is_repeated) or began < self._no_capture_until:
            return None
        # Two captures cannot overlap, and running eagerly is quicker than waiting for the other.
        if not _capturing.acquire(blocking=False):
            return None
        try:
            graph = self._capture(function, inputs)
        finally:
            _capturing.release()
        self._no_capture_until = (now := monotonic()) + _PAUSE_AFTER_CAPTURE * (now - began)
        if graph:
            self._graphs[shapes] = graph
        if len(self._graphs) > _MOST_GRAPHS:  # The shapes do not repeat soon enough to pay.
            del self._graphs[next(iter(self._graphs))]
            self._seen.clear()
        self.in_loop.is_useless |= not self._captures or bool(graph and not can_launch(graph))
        self.in_loop.set_graphs(() if self.in_loop.is_useless else self._graphs.values())
        return graph

    def _capture(self, function: Exported, inputs: list[torch.Tensor]) -> CapturedGraph | None:
        # A stream's graphs never run at once, so they share their working memory.
        pool = next((graph.replayable.pool() for graph in self._graphs.values()), None)
        replayable = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[function.device.index]
        try:
            drawn = generator.get_offset()
            function(inputs)  # Each thread sets up its libraries on first use, which no graph may.
            # Only PyTorch's own replay gives a graph new random numbers.
            self.in_loop.is_useless |= generator.get_offset() != drawn
            replayable.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return CapturedGraph(replayable, inputs, [t.contiguous() for t in function(inputs)])
            finally:
                replayable.capture_end()
        except torch.OutOfMemoryError:
            self._graphs.clear()
        except RuntimeError as error:
            self._captures = False
            _log.info("the model runs eagerly, since it cannot be captured: %r", str(error))
        return None


def _is_small(result: torch.Tensor) -> bool:
    is_plain = result.dtype in _NUMPY_DTYPES and result.is_cuda and result.is_contiguous()
    return is_plain and result.nbytes <= _SMALL_RESULT_BYTES


def _start_download(result: torch.Tensor) -> torch.Tensor:
    is_pinned = result.nbytes <= _LARGEST_PINNED_RESULT_BYTES
    copy = torch.empty(result.shape, dtype=result.dtype, pin_memory=is_pinned)
    return copy.copy_(result, non_blocking=True)


def _queue_rows(whole: torch.Tensor, stack: Stack, stream: int) -> bool:
    """The short way, for plain rows on the host. After False, `_fill` must do it all."""
    if stack.row_axis != 0 or stack.padded_extents:
        return False
    copy, first = cuda_driver.async_copier(), whole.data_ptr()
    target, row_bytes = first, whole.nbytes // max(1, whole.shape[0])
    for part in stack.parts:
        is_plain = isinstance(part, np.ndarray) and part.flags.c_contiguous
        if not (is_plain and _SMALL_PART_BYTES <= part.nbytes <= _LARGE_PART_BYTES):
            return False
        if part.shape[1:] != whole.shape[1:] or copy(target, part.ctypes.data, part.nbytes, stream):
            return False
        target += part.nbytes
    spare = (target + row * row_bytes for row in range(stack.spare_rows))
    return not any(copy(row, first, row_bytes, stream) for row in spare)


def _fill(whole: torch.Tensor, stack: Stack) -> None:
    parts, axis = stack.parts, stack.row_axis
    if axis is None:
        whole.copy_(_tensor(parts[0]), non_blocking=True)
        return
    is_small = parts[0].nbytes < _SMALL_PART_BYTES and not any(map(torch.is_tensor, parts))
    if stack.padded_extents or is_small:
        whole.copy_(as_tensor(stack.to_array()), non_blocking=True)
        return
    extents = [part.shape[axis] for part in parts]
    used = whole.narrow(axis, 0, rows := sum(extents))
    torch._foreach_copy_(used.split(extents, axis), list(map(_tensor, parts)), True)
    if stack.spare_rows:
        whole.narrow(axis, rows, stack.spare_rows).copy_(used.narrow(axis, 0, 1))


def _tensor(value: Value) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else as_tensor(value)
