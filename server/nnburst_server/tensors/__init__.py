"""Tensor handles, the factories that make them, and the registry that chooses a factory."""

from .factories import MemorySource, TensorHandleFactory, TensorInfo
from .handles import TensorHandle
from .host import HOST, Allocator, HostFactory, SharedMemoryFactory
from .memory import MemoryGroup, MemoryManager
from .registry import EdgeStrategy, FactoryRegistry

__all__ = [
    "HOST",
    "Allocator",
    "EdgeStrategy",
    "FactoryRegistry",
    "HostFactory",
    "MemoryGroup",
    "MemoryManager",
    "MemorySource",
    "SharedMemoryFactory",
    "TensorHandle",
    "TensorHandleFactory",
    "TensorInfo",
]
