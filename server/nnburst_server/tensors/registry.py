"""Finds the factory for a tensor."""

from nnburst_shared.errors import GeneralFailureError

from .handles import MemorySource, TensorHandle, TensorHandleFactory, TensorInfo


class FactoryRegistry:
    def __init__(self) -> None:
        self._factories: dict[str, TensorHandleFactory] = {}
        self._importers: dict[str, str] = {}

    def register(self, factory: TensorHandleFactory) -> None:
        """The first factory with an id wins."""
        self._factories.setdefault(factory.id, factory)

    def pair(self, copy_id: str, import_id: str) -> None:
        """Says that whoever takes tensors of `copy_id` can also take those of `import_id`."""
        self._importers[copy_id] = import_id

    def find(
        self, factory_id: str, source: MemorySource = MemorySource.UNDEFINED
    ) -> TensorHandleFactory | None:
        factory = self._factories.get(factory_id)
        return factory if factory and source in factory.import_sources else None

    def handle_for(
        self, region: memoryview, info: TensorInfo, factory_id: str
    ) -> tuple[TensorHandle, bool]:
        """A handle for a request's tensor, and whether it is the region itself or needs copies."""
        if importer := self.find(self._importers.get(factory_id, ""), MemorySource.MALLOC):
            handle = importer.create(info)
            if handle.import_memory(region):
                return handle, True
        if not (factory := self.find(factory_id)):
            raise GeneralFailureError(f"no tensor factory has the id {factory_id!r}")
        handle = factory.create(info)
        handle.allocate()
        return handle, False
