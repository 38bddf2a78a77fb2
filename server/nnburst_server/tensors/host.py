"""Tensors that the CPU can address: in the worker's own memory, or in shared memory."""

import mmap
import weakref

import numpy as np

from nnburst_shared.contract.elements import ALIGNMENT
from nnburst_shared.contract.types import Array

from .factories import MemorySource, Storage, TensorHandleFactory, TensorInfo

HOST = "host"


class Allocator:
    """Where host tensors get their bytes. Subclass it to replace it."""

    def allocate(self, size: int, alignment: int) -> memoryview:
        block = np.empty(size + alignment, np.uint8)
        start = -block.ctypes.data % alignment
        return block[start : start + size].data

    def free(self, block: memoryview) -> None:
        """Called when no tensor or array uses the block any more."""


class _CpuFactory(TensorHandleFactory):
    """Its storage is a flat array."""

    target = "cpu"
    export_sources = MemorySource.MALLOC

    def wrap(self, array: Array) -> Storage:
        return array.reshape(-1)

    def map(self, storage: Storage, offset: int, info: TensorInfo, blocking: bool) -> Array:
        elements: Array = storage
        if elements.dtype != info.dtype:  # A memory group's bytes.
            elements = elements[: (offset + info.size) * info.dtype.itemsize].view(info.dtype)
        return elements[offset : offset + info.size].reshape(info.shape)


class HostFactory(_CpuFactory):
    id = HOST

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator

    def new_storage(self, info: TensorInfo) -> Storage:
        if info.dtype.hasobject:
            return np.empty(info.size, info.dtype)
        block = self._allocator.allocate(info.nbytes, ALIGNMENT)
        storage = np.frombuffer(block, info.dtype, info.size)  # The base of all its views.
        weakref.finalize(storage, self._allocator.free, block)
        return storage


class SharedMemoryFactory(_CpuFactory):
    id = "shared_memory"
    import_sources = MemorySource.MALLOC

    def new_storage(self, info: TensorInfo) -> Storage:
        return np.frombuffer(mmap.mmap(-1, max(1, info.nbytes)), info.dtype, info.size)
