"""The shared memory behind `nnburst.empty`, and finding an array's place in it."""

import bisect
import os
import weakref
from collections import defaultdict

import numpy as np

from nnburst_shared.contract.elements import ALIGNMENT
from nnburst_shared.contract.types import Array
from nnburst_shared.system.finalizers import Finalizer

from .. import hal

# A pool costs a descriptor, so smaller arrays share pools of equal-sized blocks.
_LARGEST_BLOCK = 256 << 10
_SMALLEST_SLAB = 64 << 10
_FEWEST_BLOCKS = 8


_slab_starts: list[int] = []
_slab_at_start: "weakref.WeakValueDictionary[int, _Slab]" = weakref.WeakValueDictionary()


class _Slab:
    def __init__(self, block_size: int, count: int) -> None:
        self.memory = hal.Memory(block_size * count)
        self.address = self.memory.array(1, np.uint8).ctypes.data
        self.pid = os.getpid()
        # Only pop() and append() touch it, so threads and finalisers need no lock.
        self.free = list(range(0, block_size * count, block_size))
        _slab_at_start[self.address] = self
        bisect.insort(_slab_starts, self.address)
        weakref.finalize(self, _slab_starts.remove, self.address).atexit = False

    @property
    def own_memory(self) -> hal.Memory | None:
        """None for an inherited pool, whose name goes when the parent is done with it."""
        return self.memory if self.pid == os.getpid() else None


class Block(np.ndarray):
    """The base of a shared array and of all its views, so it goes when the last of them does."""

    slab: _Slab


_slabs: defaultdict[int, list[weakref.ref[_Slab]]] = defaultdict(list)
os.register_at_fork(after_in_child=_slabs.clear)


def allocate(size: int) -> Array:
    """Returns `size` bytes, which are freed with the last view of them."""
    slab, offset = _take_block(size)
    block = Block(size, np.uint8, buffer=slab.memory.buf, offset=offset)
    block.slab = slab
    Finalizer(block, slab.free.append, offset)
    return block


def locate(array: Array) -> tuple[hal.Memory, int] | None:
    """The pool and offset of an array that can be passed as it lies."""
    slab = slab_of(array)
    if not (slab and array.flags.c_contiguous and array.size and (memory := slab.own_memory)):
        return None
    return memory, array.ctypes.data - slab.address


def slab_of(array: Array) -> _Slab | None:
    base: object = array.base
    while type(base) is not Block:
        if not isinstance(base, np.ndarray):
            # Another library's view hides the block, as a tensor's `numpy()` does.
            return slab_at(array.ctypes.data) if base is not None and _slab_starts else None
        base = base.base
    return base.slab


def slab_at(address: int) -> _Slab | None:
    starts = _slab_starts.copy()  # A finaliser may change it at any moment.
    slab = _slab_at_start.get(starts[bisect.bisect(starts, address) - 1]) if starts else None
    return slab if slab and 0 <= address - slab.address < slab.memory.size else None


def _take_block(size: int) -> tuple[_Slab, int]:
    if size > _LARGEST_BLOCK:
        return _Slab(size, 1), 0
    block_size = max(ALIGNMENT, 1 << (size - 1).bit_length())
    slabs = _slabs[block_size]
    for reference in slabs[::-1]:
        if slab := reference():
            try:
                return slab, slab.free.pop()
            except IndexError:
                continue
    slab = _Slab(block_size, max(_FEWEST_BLOCKS, _SMALLEST_SLAB // block_size))
    offset = slab.free.pop()
    slabs.append(weakref.ref(slab, slabs.remove))
    return slab, offset
