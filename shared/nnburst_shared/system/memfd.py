"""Anonymous files in memory.

Some builds of Python, such as conda-forge's, lack os.memfd_create and the constants that go with
it. So this calls the C library, and has the kernel's numbers.
"""

import ctypes
import fcntl
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create


def create(name: str) -> int:
    descriptor: int = _memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def fix_size(descriptor: int, size: int) -> None:
    """Sets the size for good, so that another process cannot shrink the file under a mapping."""
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
