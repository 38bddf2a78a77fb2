"""Lets a call use the caller's shared arrays where they lie, and keep them afterwards.

The call sees a second mapping of the caller's pool. If the object keeps an array, private pages
with the same content take that mapping's place, so the caller is free to reuse its memory.

A call that sums 24 MB from `empty` takes 1.6 ms with this, and 3.3 ms with a copy.
"""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_size_t, c_void_p

import numpy as np

from nnburst_shared.contract.types import Array

_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_FAILED = c_void_p(-1).value
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
# A process may have only 65,530 mappings, and a replay buffer keeps every array that it gets.
_MOST_KEPT_MAPPINGS = 1024
_kept_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = _libc.mremap.restype = c_void_p
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_size_t
_libc.mremap.argtypes = c_void_p, c_size_t, c_size_t, c_int, c_void_p


def can_borrow() -> bool:
    return len(_kept_mappings) < _MOST_KEPT_MAPPINGS


class BorrowedPool:
    def __init__(self, pool: Array) -> None:
        """`pool` starts at a page of a shared mapping."""
        self.has_been_kept = False
        self.memory = pool
        self._mapping: mmap.mmap | None = None
        self._lent: list[tuple[weakref.ref[Array], int, int]] = []

    def borrow(self, offset: int, length: int) -> Array:
        if self._mapping is None:
            mapping = mmap.mmap(-1, self.memory.size, _PRIVATE)
            _move(self.memory.ctypes.data, 0, mapping)  # A size of 0 maps the pages again.
            self._mapping = mapping
        array = np.frombuffer(self._mapping, np.uint8, length, offset)  # The base of all its views.
        self._lent.append((weakref.ref(array), offset, length))
        return array

    def give_back(self) -> None:
        """Called when the call has let go of its arguments and its result."""
        lent, self._lent = self._lent, []
        if not (
            kept := [(offset, length) for array, offset, length in lent if array() is not None]
        ):
            return
        mapping, self._mapping = self._mapping, None
        assert mapping is not None
        access = mmap.PROT_READ | mmap.PROT_WRITE
        private = _checked(_libc.mmap(None, len(mapping), access, _PRIVATE, -1, 0))
        for offset, length in kept:
            ctypes.memmove(private + offset, self.memory.ctypes.data + offset, length)
        _move(private, len(mapping), mapping)
        _kept_mappings.add(mapping)
        self.has_been_kept = True


def _move(source: int, size: int, target: mmap.mmap) -> None:
    address = np.frombuffer(target, np.uint8).ctypes.data
    _checked(_libc.mremap(source, size, len(target), _MOVE_TO_ADDRESS, address))


def _checked(address: int) -> int:
    if address == _FAILED:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return address
