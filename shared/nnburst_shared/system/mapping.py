"""Maps shared files without keeping their descriptors.

`mmap.mmap` keeps a descriptor for each file, so pools and mailboxes would use up `ulimit -n`.
Its `trackfd=False` can replace this once Python 3.13 is the oldest that nnburst supports.
"""

import ctypes
import errno
import functools
import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path

_MAP_FIXED = 0x10
_USUAL_MAPS = 65530
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_live: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def map_file(descriptor: int, size: int) -> mmap.mmap:
    """The file must have `size` bytes. It is mapped over an anonymous mapping, which owns it."""
    # Threads and malloc need maps too, and a process does not survive their failure.
    if fraction_in_use() >= 0.875:
        raise OSError(
            errno.ENOMEM, "too many pools and bursts; close some, or raise vm.max_map_count"
        )
    owner = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(owner))
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _mmap(address, size, access, flags, descriptor, 0) != address:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    _live.add(owner)
    return owner


def fraction_in_use() -> float:
    """How many of the maps that the kernel allows a process are those of `map_file`."""
    return len(_live) / _most_maps()


@functools.cache
def _most_maps() -> int:
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_bytes())
    return _USUAL_MAPS
