"""A model's queues on the GPU. The C loop may use each while Python does not."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_int64

from ... import native
from .cuda_queue import CudaQueue
from .residence import Residence


class QueuePool:
    def __init__(self, residence: Residence, count: int, captures: bool) -> None:
        launching = threading.Lock()
        self.queues = [CudaQueue(residence, captures, launching) for _ in range(count)]
        self.is_shared_with_loop = captures and bool(native.path())
        self.version = c_int64()
        """The name's, once the weights have been replaced in place. The loop reads it."""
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

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No run is under way during the block. Python must start none."""
        with ExitStack() as taken:
            for queue in self.queues if self.is_shared_with_loop else ():
                queue.in_loop.loan.take_back()
                taken.callback(queue.in_loop.loan.lend)
            yield

    def _give_back(self, queue: CudaQueue) -> None:
        if self.is_shared_with_loop:
            queue.in_loop.loan.lend()
        with self._changed:
            self._idle.append(queue)
            self._changed.notify()
