"""Flushing of denormal numbers, which the engine sets only in the thread that opens a session."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

DENORMALS_OPTION = "session.set_denormal_as_zero"

# In x86-64's fenv_t, the word that is MXCSR, and its bits "flush to zero" and "denormals are zero".
_MXCSR, _FLUSHING = 7, 0x8040
_Environment = ctypes.c_uint32 * 8
_libm = ctypes.CDLL(None)


@contextmanager
def flushing_denormals() -> Iterator[None]:
    if platform.machine() != "x86_64":  # The engine's option does nothing elsewhere.
        yield
        return
    _libm.fegetenv(before := _Environment())
    during = _Environment(*before)
    during[_MXCSR] |= _FLUSHING
    _libm.fesetenv(during)
    try:
        yield
    finally:
        _libm.fesetenv(before)
