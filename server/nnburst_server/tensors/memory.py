"""Lets tensors whose lifetimes do not overlap share storage."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nnburst_shared.contract.errors import GeneralFailureError

from .factories import Storage, TensorHandleFactory, TensorInfo
from .handles import TensorHandle


class MemoryManager:
    """One pool of buffers, which its groups take in turn. It holds none while it is released."""

    def __init__(self, factory: TensorHandleFactory) -> None:
        self.generation = 0
        """Changes whenever a buffer is replaced."""
        self._factory = factory
        self._lock = threading.Lock()
        self._pool: list[tuple[int, Storage]] | None = None

    @property
    def allocated_bytes(self) -> int:
        return sum(size for size, _ in self._pool or ())

    def acquire(self) -> None:
        with self._lock:
            self._pool = self._pool or []

    def release(self) -> None:
        with self._lock:
            self._pool = None
            self.generation += 1

    @contextmanager
    def lend(self, sizes: list[int]) -> Iterator[list[Storage]]:
        """Buffers of at least these sizes, which descend. Waits while another group has them."""
        with self._lock:
            if (pool := self._pool) is None:
                raise GeneralFailureError("the memory manager has not been acquired")
            for position, size in enumerate(sizes):
                if position == len(pool) or pool[position][0] < size:
                    storage = self._factory.new_storage(TensorInfo(np.dtype(np.uint8), (size,)))
                    pool[position : position + 1] = [(size, storage)]
                    self.generation += 1
            yield [storage for _, storage in pool]


class _Block:
    def __init__(self) -> None:
        self.size = 0
        self.tenants: list[TensorHandle] = []


class MemoryGroup:
    """Plans storage. Manage a tensor at its producer, and allocate it after its last consumer."""

    def __init__(self, manager: MemoryManager) -> None:
        self.total_bytes = 0
        """What its tensors would take without sharing."""
        self._manager = manager
        self._open: dict[TensorHandle, _Block] = {}
        self._free: list[_Block] = []

    @property
    def peak_bytes(self) -> int:
        return sum(block.size for block in (*self._free, *self._open.values()))

    def open_lifetime(self, handle: TensorHandle) -> None:
        size = handle.info.nbytes
        # The tightest block that fits, or else the largest, which grows.
        fitting = [block for block in self._free if block.size >= size]
        block = fitting[-1] if fitting else self._free[0] if self._free else _Block()
        if block.tenants:
            self._free.remove(block)
        block.size = max(block.size, size)
        block.tenants.append(handle)
        self._open[handle] = block
        self.total_bytes += size

    def close_lifetime(self, handle: TensorHandle) -> None:
        if handle not in self._open:
            raise GeneralFailureError("the tensor's lifetime is already closed")
        self._free.append(self._open.pop(handle))
        self._free.sort(key=lambda block: -block.size)

    @contextmanager
    def acquired(self) -> Iterator[None]:
        """Its tensors have storage within the block."""
        if self._open:
            raise GeneralFailureError("a managed tensor has not been allocated")
        with self._manager.lend([block.size for block in self._free]) as buffers:
            self._bind(buffers)
            try:
                yield
            finally:
                self._bind([None] * len(self._free))

    def _bind(self, buffers: list[Storage]) -> None:
        for block, storage in zip(self._free, buffers, strict=False):
            for handle in block.tenants:
                handle.bind(storage)
