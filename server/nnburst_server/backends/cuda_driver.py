"""Facts from NVIDIA's driver itself, since importing an engine for them takes seconds."""

import ctypes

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


def _driver() -> ctypes.CDLL:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceUnavailableError("there is no CUDA driver") from None
    if cuda.cuInit(0):
        raise DeviceUnavailableError("there is no CUDA device")
    return cuda
