"""NVIDIA's driver itself. Importing an engine takes seconds, and its calls give up the GIL."""

import ctypes
import functools
from collections.abc import Callable

from nnburst_shared.contract.errors import DeviceUnavailableError

from ..contexts import Capabilities


def device_count() -> int:
    _driver().cuDeviceGetCount(ctypes.byref(count := ctypes.c_int()))
    return count.value


def capabilities() -> Capabilities:
    cuda, name, size = _driver(), ctypes.create_string_buffer(256), ctypes.c_size_t()
    cuda.cuDeviceGetName(name, len(name), 0)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(size), 0)
    return {"hardware": name.value.decode(), "memory_bytes": size.value}


@functools.cache
def async_copier() -> Callable[[int, int, int, int], int]:
    """Takes a target, a source, a size and a stream, and returns 0 if it has queued the copy.

    It keeps the GIL, since getting that back from another executor costs more than the call.
    """
    return ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(("cuMemcpyAsync", _driver()))


def stream_context(stream: int) -> int | None:
    _driver().cuStreamGetCtx(ctypes.c_void_p(stream), ctypes.byref(context := ctypes.c_void_p()))
    return context.value


def function_addresses(*names: str) -> list[int | None]:
    return [ctypes.c_void_p.from_buffer(getattr(_driver(), name)).value for name in names]


def _driver() -> ctypes.CDLL:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceUnavailableError("there is no CUDA driver") from None
    if cuda.cuInit(0):
        raise DeviceUnavailableError("there is no CUDA device")
    return cuda
