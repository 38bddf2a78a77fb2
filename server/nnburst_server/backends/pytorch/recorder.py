"""A CUDA stream that is one user's alone, and the capture of graphs on it.

`torch.cuda.Stream()` hands out the same 32 streams in turn, so the streams come from the driver.
PyTorch keeps memory under each stream that it has seen, so they are used again and not destroyed.

PyTorch keeps cuBLAS's workspace by stream too, and newer versions free it as any graph of that
stream is destroyed (pytorch/pytorch#193402). So the workspaces are dropped around each capture.
The graph then takes its own from its memory pool, which lasts as long as the graph does.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from .. import cuda_driver
from ..capture_gate import gate

_drop_workspaces = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
CAN_CAPTURE = hasattr(torch._C, "_cuda_clearCublasWorkspaces")
"""With a PyTorch that lacks this private function, models run eagerly."""


@dataclass(eq=False)
class CapturedGraph:
    replayable: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    is_random: bool


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.stream = torch.cuda.ExternalStream(cuda_driver.create_stream(device.index), device)
        # Graphs that share a generator with another stream can draw the same numbers as it does.
        self._generator = torch.Generator(device)
        self._generator.seed()
        # A stream's graphs never run at once, so they share their working memory.
        self._pool: tuple[int, int] | None = None
        self._graphs_in_pool = 0
        self._dropped: list[torch.cuda.CUDAGraph] = []
        """A graph may be dropped at any moment, but not destroyed while another is captured."""

    @staticmethod
    def lend(device: torch.device, user: object, tenant: int = 0) -> "Recorder":
        """It is `user`'s until that is collected, and then goes only to the same tenant's."""
        try:
            recorder = _spare[device, tenant].pop()
        except IndexError:
            _all.append(recorder := Recorder(device))
        weakref.finalize(user, _spare[device, tenant].append, recorder)
        return recorder

    def capture(
        self,
        function: Callable[[list[torch.Tensor]], list[torch.Tensor]],
        inputs: list[torch.Tensor],
    ) -> CapturedGraph | None:
        """None if others are in the way. This thread must have just run the function.

        Each thread sets up its libraries on first use, which no graph may.
        """
        with gate.closed() as is_alone:
            if not is_alone:
                return None
            with self._capturing() as replayable:
                outputs = [output.contiguous() for output in function(inputs)]
            graph = CapturedGraph(replayable, inputs, outputs, self._is_random(replayable))
            weakref.finalize(graph, self._dropped.append, replayable)
            self.destroy_dropped()  # Only now, since they have kept the pool for the new one.
        return graph

    def destroy_dropped(self) -> None:
        """The gate must be closed."""
        while self._dropped:
            self._dropped.pop().reset()
            self._graphs_in_pool -= 1

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        replayable, pool = torch.cuda.CUDAGraph(), self._pool if self._graphs_in_pool else None
        _drop_workspaces()
        with _without_collections(), self._own_random_numbers():
            replayable.capture_begin(pool, capture_error_mode="thread_local")
            is_whole = False
            try:
                yield replayable
                is_whole = True
            finally:
                # PyTorch 2.11 leaves its allocator and generator broken if the end fails.
                was_spoilt = cuda_driver.restart_spoilt_capture(self.stream.cuda_stream)
                _drop_workspaces()
                replayable.capture_end()
                self._pool = replayable.pool()
                self._graphs_in_pool += 1
                if was_spoilt or not is_whole:
                    self._dropped.append(replayable)
        if was_spoilt:
            raise RuntimeError("something has waited for the whole device")

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        default = torch.cuda.default_generators[self._device.index]
        shared = default.graphsafe_get_state()
        default.graphsafe_set_state(self._generator)
        try:
            yield
        finally:
            default.graphsafe_set_state(shared)

    def _is_random(self, replayable: torch.cuda.CUDAGraph) -> bool:
        drawn = self._generator.get_offset()
        replayable.replay()
        return bool(self._generator.get_offset() != drawn)


_all: list[Recorder] = []
_spare: defaultdict[tuple[torch.device, int], list[Recorder]] = defaultdict(list)


def release_memory() -> None:
    """Gives the GPU back what no graph and no tensor uses."""
    with gate.closed() as is_alone:
        if is_alone:
            for recorder in _all:
                recorder.destroy_dropped()
            _drop_workspaces()
    with gate:
        torch.cuda.empty_cache()


@contextmanager
def _without_collections() -> Iterator[None]:
    """A finaliser may free memory, which a thread that captures must not."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
