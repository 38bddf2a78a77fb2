"""The shared memory behind `nnburst.empty`, and finding an array's place in it."""

import os
import weakref
from collections import defaultdict

import numpy as np

from nnburst_shared.contract.elements import ALIGNMENT
from nnburst_shared.contract.types import Array
from nnburst_shared.system.finalizers import Finalizer
from nnburst_shared.system.weak_bag import WeakBag

from .. import hal

# A pool costs a descriptor, so smaller arrays share pools of equal-sized blocks.
_LARGEST_BLOCK = 256 << 10
_SMALLEST_SLAB = 64 << 10
_FEWEST_BLOCKS = 8


_all_slabs: WeakBag["_Slab"] = WeakBag()


class _Slab:
    def __init__(self, block_size: int, count: int) -> None:
        self.memory = hal.Memory(block_size * count)
        self.address = self.memory.array(1, np.uint8).ctypes.data
        self.pid = os.getpid()
        # Only pop() and append() touch it, so threads and finalisers need no lock.
        self.free = list(range(0, block_size * count, block_size))
        _all_slabs.add(self)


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
    base = array.base
    while type(base) is not Block:
        if not isinstance(base, np.ndarray):
            return None
        base = base.base
    slab = base.slab
    # An inherited pool's name goes when the parent is done with it.
    if not array.flags.c_contiguous or not array.size or slab.pid != os.getpid():
        return None
    return slab.memory, array.ctypes.data - slab.address


def locate_by_address(array: Array) -> tuple[hal.Memory, int] | None:
    """As `locate`, for a contiguous view whose base is another library's tensor."""
    address, pid = array.ctypes.data, os.getpid()
    for slab in _all_slabs if array.size else ():
        if slab.pid == pid and 0 <= address - slab.address <= slab.memory.size - array.nbytes:
            return slab.memory, address - slab.address
    return None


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
