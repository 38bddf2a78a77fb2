"""A model's queues on the GPU. The C loop may use each while Python does not."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ... import native
from .cuda_queue import CudaQueue


class QueuePool:
    def __init__(self, device: torch.device, count: int, captures: bool) -> None:
        self.queues = [CudaQueue(device, captures) for _ in range(count)]
        self.is_shared_with_loop = captures and bool(native.path())
        self._idle: list[CudaQueue] = []
        self._changed = threading.Condition()
        for queue in self.queues:
            self._give_back(queue)

    @contextmanager
    def take(self) -> Iterator[CudaQueue]:
        with self._changed:
            self._changed.wait_for(self._idle.__len__)
            # The latest has the most graphs. One in which the loop missed a graph must capture it.
            queue = next((s for s in self._idle if s.in_loop.has_missed), self._idle[-1])
            self._idle.remove(queue)
        try:
            if self.is_shared_with_loop:
                queue.in_loop.loan.take_back()
                queue.in_loop.has_missed = False
            yield queue
        finally:
            self._give_back(queue)

    def _give_back(self, queue: CudaQueue) -> None:
        if self.is_shared_with_loop:
            queue.in_loop.loan.lend()
        with self._changed:
            self._idle.append(queue)
            self._changed.notify()
