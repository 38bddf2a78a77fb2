"""Tunes glibc's allocator. With another C library these do nothing."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """Without this, each run of an engine that has no arena faults its large tensors in again."""
    _tune(most_mappings=0, trim_threshold=1 << 30, top_pad=64 << 20)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For loading and unloading, in which an engine frees about a model's size."""
    _tune(most_mappings=65536, trim_threshold=128 << 10, top_pad=128 << 10)  # glibc's defaults
    try:
        yield
    finally:
        keep_freed_memory()
        trim()


def trim() -> None:
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)


def trim_own() -> None:
    """Also the end of this thread's heap, which shrinks only as a large block of it is freed."""
    with returning_freed_memory():
        bytearray(100 << 10)


def _tune(most_mappings: int, trim_threshold: int, top_pad: int) -> None:
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_MAX, most_mappings)
        mallopt(_M_TRIM_THRESHOLD, trim_threshold)
        mallopt(_M_TOP_PAD, top_pad)
