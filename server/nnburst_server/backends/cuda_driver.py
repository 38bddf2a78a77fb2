"""NVIDIA's driver itself. Importing an engine takes seconds, and its calls give up the GIL."""

import ctypes
import functools
from collections.abc import Callable

from nnburst_shared.contract.errors import DeviceUnavailableError, ResourceExhaustedError

from ..contexts import Capabilities

_NON_BLOCKING = 1
_INVALIDATED = 2
_THREAD_LOCAL = 1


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


def create_stream(number: int) -> int:
    """One in the context that the engines use. It does not wait for the default stream."""
    cuda, device = _driver(), ctypes.c_int()
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    status = (
        cuda.cuDeviceGet(ctypes.byref(device), number)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        or cuda.cuCtxPushCurrent_v2(context)
    )
    if not status:
        status = cuda.cuStreamCreate(ctypes.byref(stream), _NON_BLOCKING)
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    if not stream.value:
        raise ResourceExhaustedError(f"cannot create a stream on cuda:{number}: error {status}")
    return stream.value


def restart_spoilt_capture(stream: int) -> bool:
    """Replaces a capture that has been invalidated by an empty one, and says whether it did."""
    cuda, handle, status = _driver(), ctypes.c_void_p(stream), ctypes.c_int()
    cuda.cuStreamIsCapturing(handle, ctypes.byref(status))
    if status.value != _INVALIDATED:
        return False
    cuda.cuStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
    cuda.cuStreamBeginCapture_v2(handle, _THREAD_LOCAL)
    return True


def stream_context(stream: int) -> int | None:
    _driver().cuStreamGetCtx(ctypes.c_void_p(stream), ctypes.byref(context := ctypes.c_void_p()))
    return context.value


def function_addresses(*names: str) -> list[int | None]:
    return [ctypes.c_void_p.from_buffer(getattr(_driver(), name)).value for name in names]


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceUnavailableError("there is no CUDA driver") from None
    if cuda.cuInit(0):
        raise DeviceUnavailableError("there is no CUDA device")
    return cuda
