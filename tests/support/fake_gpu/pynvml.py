"""NVIDIA's management library, for the GPU of driver.c."""

import os
import uuid
from types import SimpleNamespace

import numpy as np


class NVMLError(Exception):
    pass


def _processes():
    pairs = np.fromfile(os.environ["FAKE_GPU"], np.int64)[2:].reshape(-1, 2)
    alive = [pair for pair in pairs[pairs[:, 0] > 0].tolist() if os.path.exists(f"/proc/{pair[0]}")]
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in alive]


def _memory(_):
    if os.environ.get("FAKE_GPU_TELLS_NOTHING"):
        raise NVMLError
    total = int(np.fromfile(os.environ["FAKE_GPU"], np.int64, 1)[0])
    return SimpleNamespace(total=total, free=total - sum(p.usedGpuMemory for p in _processes()))


globals().update(
    nvmlInit=lambda: None,
    nvmlDeviceGetCount=lambda: 1,
    nvmlDeviceGetHandleByIndex=lambda index: index,
    nvmlDeviceGetUUID=lambda _: f"GPU-{uuid.UUID(bytes=bytes([7] * 16))}",
    nvmlDeviceGetMemoryInfo=_memory,
    nvmlDeviceGetComputeRunningProcesses=lambda _: _processes(),
)
