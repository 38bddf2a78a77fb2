"""The interfaces of tensor memory."""

from abc import ABC, abstractmethod
from enum import IntFlag
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.types import Array, Shape


class MemorySource(IntFlag):
    UNDEFINED = 0
    MALLOC = 1


class TensorInfo(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape


class TensorHandle(ABC):
    """A tensor's storage. It has none until it allocates or imports some."""

    def __init__(self, info: TensorInfo) -> None:
        self.info = info

    @abstractmethod
    def allocate(self) -> None: ...

    @abstractmethod
    def import_memory(self, region: memoryview) -> bool:
        """Uses `region` in place, if it can."""

    @abstractmethod
    def map(self) -> Array:
        """The tensor, as the host sees it."""


class TensorHandleFactory(ABC):
    id: str
    import_sources = MemorySource.UNDEFINED

    @abstractmethod
    def create(self, info: TensorInfo) -> TensorHandle: ...
