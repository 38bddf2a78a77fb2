"""Moves what the engine has mapped from a model's files into the process's own memory.

A mapped page changes with its file, and faults once the file is cut short. The engine has no option
against mapping. So each mapping is replaced by a copy at the same address, which the engine unmaps
as it would the original.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from nnburst_shared.contract.errors import ResourceExhaustedError

_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_FAILED = c_void_p(-1).value
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = _libc.mremap.restype = c_void_p
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_size_t
_libc.mremap.argtypes = c_void_p, c_size_t, c_size_t, c_int, c_void_p
_libc.munmap.argtypes = c_void_p, c_size_t
# Another session that is opening from the same files could unmap a range while it is replaced.
_opening = threading.Lock()


class _Area(NamedTuple):
    start: int
    end: int
    file: tuple[bytes, bytes]
    """Its device and inode."""


@contextmanager
def copying_mappings(paths: Collection[str]) -> Iterator[None]:
    """Afterwards, nothing that the block has mapped depends on these files."""
    if not paths:
        yield
        return
    with _opening:
        files = _identities(paths)
        before = set(_private_areas())
        yield
        files |= _identities(paths)  # One may have been replaced before the engine opened it.
        for area in _private_areas():
            if area.file in files and area not in before:
                _replace_with_copy(area.start, area.end - area.start)


def _identities(paths: Collection[str]) -> set[tuple[bytes, bytes]]:
    """On overlayfs and Btrfs, `stat` names another device than the list of mappings does."""
    with ExitStack() as samples:
        starts = set()
        for path in paths:
            with suppress(FileNotFoundError), open(path, "rb") as file:
                starts.add(start := _map(1, mmap.MAP_PRIVATE, file.fileno()))
                samples.callback(_libc.munmap, start, 1)
        return {area.file for area in _private_areas() if area.start in starts}


def _private_areas() -> Iterator[_Area]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, device, inode = line.split(maxsplit=5)[:5]
        if inode != b"0" and access.endswith(b"p"):
            start, _, end = span.partition(b"-")
            yield _Area(int(start, 16), int(end, 16), (device, inode))


def _replace_with_copy(address: int, size: int) -> None:
    copy = _map(size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE, -1)
    ctypes.memmove(copy, address, size)
    if _libc.mremap(copy, size, size, _MOVE_TO_ADDRESS, address) == _FAILED:
        _libc.munmap(copy, size)
        raise _failure(size)


def _map(size: int, flags: int, descriptor: int) -> int:
    address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == _FAILED:
        raise _failure(size)
    return address


def _failure(size: int) -> Exception:
    reason = os.strerror(ctypes.get_errno())
    return ResourceExhaustedError(f"cannot map {size} bytes for a model's weights: {reason}")
