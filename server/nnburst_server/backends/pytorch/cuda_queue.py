"""A queue of work on the GPU: a `torch.cuda.Stream`, with the graphs that it has captured."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock

import numpy as np
import torch

from nnburst_shared.contract.types import Array, Shape

from .. import cuda_driver
from ..capture_gate import gate
from ..runner import Stack, Value
from .arrays import as_array, as_tensor, numpy_dtype
from .cuda_native import NativeQueue, can_launch
from .exported import Exported
from .graph_cache import GraphCache
from .pinning import LARGEST_PINNED_RESULT_BYTES, SMALL_PART_BYTES
from .residence import Residence

_MOST_GRAPHS = 64
_TURN_SECONDS = 0.1
# A copy from memory that is not pinned blocks, and must not keep the GIL for long.
_LARGE_PART_BYTES = 8 << 20
_SMALL_RESULT_BYTES = 256 << 10
_NUMPY_DTYPES = {kind: numpy_dtype(kind) for kind in (torch.float16, torch.float32, torch.int64)}


class CudaQueue:
    """Runs one execution at a time. Shapes that it sees twice become a CUDA graph."""

    def __init__(self, residence: Residence, captures: bool, launching: Lock) -> None:
        recorder = residence.lend_recorder(self)
        self.stream = recorder.stream
        self._handle = self.stream.cuda_stream
        self._cache = GraphCache(recorder, _MOST_GRAPHS, captures)
        self._launching = launching
        self.in_loop = NativeQueue(self._handle)

    def launch(
        self, function: Exported, stacks: Sequence[Stack], shapes: tuple[Shape, ...]
    ) -> list[torch.Tensor]:
        """`shapes` are the stacks'. The next launch may overwrite the results."""
        if graph := self._cache.find(shapes):
            inputs = graph.inputs
        else:
            inputs = [
                torch.empty(shape, dtype=dtype, device=function.device)
                for shape, dtype in zip(shapes, function.input_dtypes, strict=True)
            ]
        for whole, stack in zip(inputs, stacks, strict=True):
            if not _queue_rows(whole, stack, self._handle):
                _fill(whole, stack)
        if not graph:
            with self._eager_turn(), gate:
                results = function(inputs)
            if self._cache.is_due(shapes):
                self._capture(function, inputs, shapes)
            return results
        graph.replayable.replay()
        return graph.outputs

    def finish(self, results: Sequence[torch.Tensor]) -> list[Array]:
        """Waits for all of the queue's work, and returns copies of `results` on the host."""
        large = [None if _is_small(result) else _download(result) for result in results]
        self.stream.synchronize()
        return [
            self._download_small(result) if array is None else array
            for result, array in zip(results, large, strict=True)
        ]

    @contextmanager
    def _eager_turn(self) -> Iterator[None]:
        """Two threads that launch at once take twice as long as in turn, for trading the GIL.

        A model that cannot be captured may wait for the GPU meanwhile, so it takes no turn.
        """
        has_turn = not self._cache.has_given_up and self._launching.acquire(timeout=_TURN_SECONDS)
        try:
            yield
        finally:
            if has_turn:
                self._launching.release()

    def _download_small(self, result: torch.Tensor) -> Array:
        array = np.empty(result.shape, _NUMPY_DTYPES[result.dtype])
        # A copy to memory that is not pinned has ended when the call returns.
        copy = cuda_driver.async_copier()
        has_failed = copy(array.ctypes.data, result.data_ptr(), array.nbytes, self._handle)
        return as_array(result.cpu()) if has_failed else array

    def _capture(self, function: Exported, inputs: list[torch.Tensor], key: Hashable) -> None:
        in_loop, cache = self.in_loop, self._cache
        graph = cache.capture(key, function, inputs)
        in_loop.is_useless |= cache.has_given_up or bool(graph and not can_launch(graph))
        in_loop.set_graphs(() if in_loop.is_useless else cache.graphs.values())


def _is_small(result: torch.Tensor) -> bool:
    is_plain = result.dtype in _NUMPY_DTYPES and result.is_cuda and result.is_contiguous()
    return is_plain and result.nbytes <= _SMALL_RESULT_BYTES


def _download(result: torch.Tensor) -> Array:
    is_pinned = result.nbytes <= LARGEST_PINNED_RESULT_BYTES
    copy = torch.empty(result.shape, dtype=result.dtype, pin_memory=is_pinned)
    # After a copy that does not block, freeing the memory would record an event on this queue.
    # By then the queue may be capturing for another call.
    return as_array(copy.copy_(result))


def _queue_rows(whole: torch.Tensor, stack: Stack, handle: int) -> bool:
    """The short way, for plain rows on the host. After False, `_fill` must do it all."""
    if stack.row_axis != 0 or stack.padded_extents:
        return False
    copy, first = cuda_driver.async_copier(), whole.data_ptr()
    target, row_bytes = first, whole.nbytes // max(1, whole.shape[0])
    for part in stack.parts:
        is_plain = isinstance(part, np.ndarray) and part.flags.c_contiguous
        if not (is_plain and SMALL_PART_BYTES <= part.nbytes <= _LARGE_PART_BYTES):
            return False
        if part.shape[1:] != whole.shape[1:] or copy(target, part.ctypes.data, part.nbytes, handle):
            return False
        target += part.nbytes
    spare = (target + row * row_bytes for row in range(stack.spare_rows))
    return not any(copy(row, first, row_bytes, handle) for row in spare)


def _fill(whole: torch.Tensor, stack: Stack) -> None:
    parts, axis = stack.parts, stack.row_axis
    if axis is None:
        whole.copy_(_tensor(parts[0]), non_blocking=True)
        return
    is_small = parts[0].nbytes < SMALL_PART_BYTES and not any(map(torch.is_tensor, parts))
    if stack.padded_extents or is_small:
        whole.copy_(as_tensor(stack.to_array()), non_blocking=True)
        return
    extents = [part.shape[axis] for part in parts]
    used = whole.narrow(axis, 0, rows := sum(extents))
    copy_all(used.split(extents, axis), list(map(_tensor, parts)), True)
    if stack.spare_rows:
        whole.narrow(axis, rows, stack.spare_rows).copy_(used.narrow(axis, 0, 1))


def _copy_each(
    targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], non_blocking: bool
) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


copy_all = getattr(torch, "_foreach_copy_", _copy_each)


def _tensor(value: Value) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else as_tensor(value)
