"""What differs between kinds of memory. The rules of a handle's life are in handles.py."""

import math
from abc import ABC, abstractmethod
from enum import IntFlag
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract.types import Array, Shape

Storage = Any
"""A factory's own kind of buffer. It is freed with its last reference."""


class MemorySource(IntFlag):
    UNDEFINED = 0
    MALLOC = 1


class TensorInfo(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class TensorHandleFactory(ABC):
    """Creates and accesses one kind of memory. Offsets count elements, not bytes."""

    id: str
    target: str
    """The device that its tensors are on."""
    import_sources = MemorySource.UNDEFINED
    export_sources = MemorySource.UNDEFINED

    @abstractmethod
    def new_storage(self, info: TensorInfo) -> Storage: ...

    @abstractmethod
    def wrap(self, array: Array) -> Storage:
        """Storage that is `array`'s own memory. Called only if `import_sources` has MALLOC."""

    @abstractmethod
    def map(self, storage: Storage, offset: int, info: TensorInfo, blocking: bool) -> Array: ...

    def unmap(self, mapping: Array) -> None:  # noqa: B027 (optional)
        pass

    def finish(self) -> None:  # noqa: B027 (optional)
        """Waits for the reads and writes that have been started."""

    def write(self, storage: Storage, offset: int, source: Array) -> None:
        self.map(storage, offset, TensorInfo(source.dtype, source.shape), True)[...] = source

    def read(self, storage: Storage, offset: int, target: Array) -> None:
        target[...] = self.map(storage, offset, TensorInfo(target.dtype, target.shape), True)
