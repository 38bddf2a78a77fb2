"""Tunes glibc's allocator. With another C library these do nothing."""

import ctypes

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """Or each run of an engine without an arena faults its large tensors in again."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_TOP_PAD, 64 << 20)


def trim() -> None:
    """Returns what an engine freed after loading: about a model's size."""
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)
