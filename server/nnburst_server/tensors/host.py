"""Tensors that the CPU can address: in the worker's own memory, or in a client's pool."""

import numpy as np

from nnburst_shared.errors import GeneralFailureError
from nnburst_shared.types import Array

from .handles import MemorySource, TensorHandle, TensorHandleFactory, TensorInfo

HOST = "host"


class _HostHandle(TensorHandle):
    _array: Array | None = None

    def allocate(self) -> None:
        self._array = np.empty(self.info.shape, self.info.dtype)

    def import_memory(self, region: memoryview) -> bool:
        return False

    def map(self) -> Array:
        if self._array is None:
            raise GeneralFailureError("the tensor has no storage; allocate or import it first")
        return self._array


class _SharedMemoryHandle(_HostHandle):
    def allocate(self) -> None:
        raise GeneralFailureError("a shared-memory tensor can only import its storage")

    def import_memory(self, region: memoryview) -> bool:
        if self.info.dtype.hasobject:
            return False
        array: Array = np.ndarray(self.info.shape, self.info.dtype, buffer=region)
        if array.flags.aligned:
            self._array = array
        return array.flags.aligned


class HostFactory(TensorHandleFactory):
    id = HOST

    def create(self, info: TensorInfo) -> TensorHandle:
        return _HostHandle(info)


class SharedMemoryFactory(TensorHandleFactory):
    id = "shared_memory"
    import_sources = MemorySource.MALLOC

    def create(self, info: TensorInfo) -> TensorHandle:
        return _SharedMemoryHandle(info)
