"""A model's CUDA streams. The C loop may use each while Python does not."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ... import native
from .cuda_stream import CudaStream


class StreamPool:
    def __init__(self, device: torch.device, count: int, captures: bool) -> None:
        self.streams = [CudaStream(device, captures) for _ in range(count)]
        self.is_shared_with_loop = captures and bool(native.path())
        self._idle: list[CudaStream] = []
        self._changed = threading.Condition()
        for stream in self.streams:
            self._give_back(stream)

    @contextmanager
    def take(self) -> Iterator[CudaStream]:
        with self._changed:
            self._changed.wait_for(self._idle.__len__)
            # The latest has the most graphs. One in which the loop missed a graph must capture it.
            stream = next((s for s in self._idle if s.in_loop.has_missed), self._idle[-1])
            self._idle.remove(stream)
        try:
            if self.is_shared_with_loop:
                stream.in_loop.loan.take_back()
                stream.in_loop.has_missed = False
            yield stream
        finally:
            self._give_back(stream)

    def _give_back(self, stream: CudaStream) -> None:
        if self.is_shared_with_loop:
            stream.in_loop.loan.lend()
        with self._changed:
            self._idle.append(stream)
            self._changed.notify()
