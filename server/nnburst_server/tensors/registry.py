"""One model's tensor factories and memory managers."""

import threading
from enum import Enum

import numpy as np

from nnburst_shared.contract.errors import GeneralFailureError
from nnburst_shared.contract.types import Array
from nnburst_shared.system.weak_bag import WeakBag

from .factories import MemorySource, TensorHandleFactory, TensorInfo
from .handles import TensorHandle
from .memory import MemoryManager


class EdgeStrategy(Enum):
    DIRECT = "direct"
    IMPORT = "import"
    COPY = "copy"


class FactoryRegistry:
    def __init__(self) -> None:
        self._factories: dict[str, TensorHandleFactory] = {}
        self._importers: dict[str, str] = {}
        self._managers: WeakBag[MemoryManager] = WeakBag()
        self._lock = threading.Lock()
        self._users = 0

    def register(self, factory: TensorHandleFactory) -> None:
        """The first factory with an id wins."""
        self._factories.setdefault(factory.id, factory)

    def pair(self, copy_id: str, import_id: str) -> None:
        """Declares that a consumer of `copy_id`'s tensors also accepts those of `import_id`."""
        self._importers[copy_id] = import_id

    def find(
        self, factory_id: str, source: MemorySource = MemorySource.UNDEFINED
    ) -> TensorHandleFactory | None:
        """The factory with this id, if it imports `source`."""
        factory = self._factories.get(factory_id)
        return factory if factory and source in factory.import_sources else None

    def edge(self, source_id: str, consumer_id: str) -> tuple[EdgeStrategy, TensorHandleFactory]:
        """How a consumer gets at a tensor of another factory, and the factory for its own end."""
        source, consumer = self._get(source_id), self._get(consumer_id)
        if source.target == consumer.target:
            return EdgeStrategy.DIRECT, consumer
        if source.export_sources and (importer := self._importer(consumer, source.export_sources)):
            return EdgeStrategy.IMPORT, importer
        return EdgeStrategy.COPY, consumer

    def handle_for(
        self, region: memoryview, info: TensorInfo, factory_id: str, may_import: bool = True
    ) -> tuple[TensorHandle, bool]:
        """A handle for a request's tensor, and whether it is the region itself or needs copies."""
        factory = self._get(factory_id)
        if (
            may_import
            and not info.dtype.hasobject
            and (importer := self._importer(factory, MemorySource.MALLOC))
        ):
            array: Array = np.ndarray(info.shape, info.dtype, buffer=region)
            if (handle := TensorHandle(importer, info)).import_memory(array):
                return handle, True
        handle = TensorHandle(factory, info)
        handle.allocate()
        return handle, False

    def register_manager(self, manager: MemoryManager) -> None:
        with self._lock:
            self._managers.add(manager)
            if self._users:
                manager.acquire()

    def acquire_memory(self) -> None:
        """The first call acquires the memory managers. The last release frees their pools."""
        with self._lock:
            self._users += 1
            if self._users == 1:
                for manager in self._managers:
                    manager.acquire()

    def release_memory(self) -> None:
        with self._lock:
            if not self._users:
                raise GeneralFailureError("the memory has not been acquired")
            self._users -= 1
            if not self._users:
                for manager in self._managers:
                    manager.release()

    def _get(self, factory_id: str) -> TensorHandleFactory:
        if factory := self.find(factory_id):
            return factory
        raise GeneralFailureError(f"no tensor factory has the id {factory_id!r}")

    def _importer(
        self, factory: TensorHandleFactory, source: MemorySource
    ) -> TensorHandleFactory | None:
        return self.find(self._importers.get(factory.id, ""), source)
