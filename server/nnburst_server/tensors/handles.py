"""A tensor's storage, in any kind of memory."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from nnburst_shared.contract.errors import GeneralFailureError, InvalidArgumentError
from nnburst_shared.contract.types import Array, Shape
from nnburst_shared.system.weak_bag import WeakBag

from .factories import MemorySource, Storage, TensorHandleFactory, TensorInfo


class Lifetimes(Protocol):
    """What a handle needs of its memory group."""

    def open_lifetime(self, handle: TensorHandle) -> None: ...

    def close_lifetime(self, handle: TensorHandle) -> None: ...


class TensorHandle:
    """A tensor. It gets storage by allocating, importing or sharing, or from its memory group.

    A sub-tensor is a contiguous part of its parent, and follows the parent's storage.
    """

    def __init__(self, factory: TensorHandleFactory, info: TensorInfo) -> None:
        self.factory = factory
        self.info = info
        self._root: TensorHandle | None = None
        self._offset = 0
        self._storage: Storage = None
        self._group: Lifetimes | None = None
        self._mapping: Array | None = None
        self._is_used = True
        self._subtensors: WeakBag[TensorHandle] | None = None

    @property
    def target(self) -> str:
        return self.factory.target

    @property
    def is_subtensor(self) -> bool:
        return self._root is not None

    @property
    def parent_handle(self) -> TensorHandle:
        """The root ancestor, which may be this handle."""
        return self._root or self

    @property
    def has_storage(self) -> bool:
        return self.parent_handle._storage is not None

    @property
    def location(self) -> tuple[Storage, int]:
        """The storage, and the offset in it, in elements."""
        root = self._root or self
        if root._storage is None:
            raise GeneralFailureError("the tensor has no storage; allocate or import it first")
        return root._storage, self._offset + (root._offset if self._root else 0)

    @property
    def array(self) -> Array:
        """A tensor on the CPU, for as long as its storage stays the same. It needs no mapping."""
        if self.target != "cpu":
            raise GeneralFailureError(f"a tensor on {self.target} must be mapped")
        return self.factory.map(*self.location, self.info, True)

    def subtensor(self, shape: Shape, offset: int = 0) -> TensorHandle:
        part = TensorHandle(self.factory, self.info._replace(shape=shape))
        if min(offset, *shape, 0) < 0 or offset + part.info.size > self.info.size:
            raise InvalidArgumentError(f"{shape} at {offset} does not fit in {self.info.shape}")
        part._root = root = self.parent_handle
        part._offset = offset + (self._offset if self._root else 0)
        root._subtensors = root._subtensors or WeakBag()
        root._subtensors.add(part)
        return part

    def manage(self, group: Lifetimes) -> None:
        """Opens the tensor's lifetime in a group. `allocate` then closes it."""
        if not self._root:
            self._check_blank("be managed")
            group.open_lifetime(self)
            self._group = group

    def allocate(self) -> None:
        if self._group:
            self._group.close_lifetime(self)
        elif not self._root:
            self._check_blank("allocate")
            self._storage = self.factory.new_storage(self.info)

    def import_memory(self, array: Array) -> bool:
        """Uses an array's memory in place, if it can. Free the handle before importing again."""
        self._check_blank("import")
        self._check_matches(array)
        if MemorySource.MALLOC not in self.factory.import_sources:
            return False
        if array.flags.aligned and array.flags.c_contiguous and not array.dtype.hasobject:
            self._storage = self.factory.wrap(array)
        return self._storage is not None

    def share(self, other: TensorHandle) -> None:
        """Uses the storage of an equal tensor on the same device."""
        self._check_blank("share")
        if (other.target, other.info) != (self.target, self.info):
            raise InvalidArgumentError(f"cannot share {other.info} on {other.target}")
        self._storage, self._offset = other.location

    def bind(self, storage: Storage) -> None:
        """Called by the tensor's memory group, to lend it storage or take that back."""
        self._storage = storage

    def free(self) -> None:
        if self._root:
            return
        if self._group:
            raise GeneralFailureError("a managed tensor's storage belongs to its group")
        if self._mapping is not None:
            self.unmap()
        self._storage, self._offset = None, 0

    def mark_unused(self) -> None:
        self._is_used = False

    def release_if_unused(self) -> None:
        """Frees a tensor that is marked unused, unless a sub-tensor of it lives."""
        if not self._is_used and not self._group and not any(self._subtensors or ()):
            self.free()

    def map(self, blocking: bool = True) -> Array:
        """The tensor as the host sees it; if not `blocking`, once its queue has finished."""
        if self._mapping is not None:
            raise GeneralFailureError("the tensor is already mapped")
        self._mapping = self.factory.map(*self.location, self.info, blocking)
        return self._mapping

    def unmap(self) -> None:
        mapping, self._mapping = self._mapping, None
        if mapping is None:
            raise GeneralFailureError("the tensor is not mapped")
        self.factory.unmap(mapping)

    def write(self, source: Array) -> None:
        """Leave `source` alone until the tensor's queue has finished."""
        self._check_matches(source)
        self.factory.write(*self.location, source)

    def read(self, target: Array) -> None:
        """`target`, which is contiguous, is valid once the tensor's queue has finished."""
        self._check_matches(target)
        self.factory.read(*self.location, target)

    def fetch(self) -> Array:
        """A copy on the host, which is valid at once."""
        self.read(copy := np.empty(self.info.shape, self.info.dtype))
        self.factory.finish()
        return copy

    def _check_blank(self, action: str) -> None:
        if self._root or self._group or self._storage is not None:
            state = "is managed" if self._group else "has storage, or is part of another"
            raise GeneralFailureError(f"a tensor that {state} cannot {action}")

    def _check_matches(self, array: Array) -> None:
        if (array.dtype, array.shape) != self.info:
            raise InvalidArgumentError(f"expected {self.info}, got {array.dtype} {array.shape}")
