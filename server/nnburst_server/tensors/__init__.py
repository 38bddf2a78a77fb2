"""Tensor handles, the factories that make them, and the registry that chooses a factory."""

from .handles import MemorySource, TensorHandle, TensorHandleFactory, TensorInfo
from .host import HOST, HostFactory, SharedMemoryFactory
from .registry import FactoryRegistry

__all__ = [
    "HOST",
    "FactoryRegistry",
    "MemorySource",
    "TensorHandle",
    "TensorHandleFactory",
    "TensorInfo",
    "default_registry",
]


def default_registry() -> FactoryRegistry:
    registry = FactoryRegistry()
    host, shared = HostFactory(), SharedMemoryFactory()
    registry.register(host)
    registry.register(shared)
    registry.pair(copy_id=host.id, import_id=shared.id)
    return registry
