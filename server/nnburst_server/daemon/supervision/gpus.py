"""What NVIDIA's management library tells about each GPU's memory. It opens no CUDA context."""

import ctypes
import functools
import uuid
from collections import Counter
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple


class GpuUse(NamedTuple):
    total: int
    free: int
    by_process: Counter[int]
    """Some containers hide these, or give the host's ids."""


def read_gpus(with_processes: bool = True) -> dict[bytes, GpuUse]:
    """By their UUIDs. A GPU that tells nothing is left out."""
    (nvml, handles), found = _open(), {}
    for name, handle in handles.items():
        with suppress(nvml.NVMLError):
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            found[name] = use = GpuUse(memory.total, memory.free, Counter())
            listed = nvml.nvmlDeviceGetComputeRunningProcesses(handle) if with_processes else ()
            for process in listed:
                use.by_process[process.pid] += process.usedGpuMemory or 0
    return found


@functools.cache
def _open() -> tuple[Any, dict[bytes, Any]]:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None, {}
    nvml, handles = import_module("pynvml"), {}  # It is slow to import.
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        for handle in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
            handles[uuid.UUID(nvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-")).bytes] = handle
    return nvml, handles
