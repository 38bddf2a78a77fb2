"""On CUDA, importing a pool means registering it as pinned memory."""

import functools
import mmap
import queue
import threading
import time
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch

from nnburst_shared.contract.types import Array
from nnburst_shared.system.mapped_files import MappedFiles

# Below this, joining a batch on the host is quicker than a transfer for each part.
SMALL_PART_BYTES = 32 << 10
LARGEST_PINNED_RESULT_BYTES = 64 << 20
_PORTABLE = 1
# An update binds every request anew, and pinning each pool again would take longer than the rest.
_LINGER_SECONDS = 0.5
_lock = threading.Lock()
_users: dict[int, int] = {}
_dropped: queue.SimpleQueue[tuple[float, mmap.mmap]] = queue.SimpleQueue()


class Pin:
    """Keeps the pool that an array lies in pinned, and mapped. Other memory is left as it is."""

    def __init__(self, array: Array) -> None:
        base: object = array
        while isinstance(base, np.ndarray | memoryview):
            base = base.obj if isinstance(base, memoryview) else base.base
        if isinstance(base, mmap.mmap) and _register(base):
            weakref.finalize(self, lambda: _dropped.put((time.monotonic(), base)))


class PinnedFiles:
    """Keeps the latest few pinned. Their pages must stay the same, so none may change its size."""

    def __init__(self, most: int) -> None:
        self._mapped = MappedFiles(most)
        self._pins: deque[Pin] = deque(maxlen=most)

    def map(self, path: str) -> Array:
        with open(path, "r+b") as file:
            memory = self._mapped.of(file.fileno())
        self._pins.append(Pin(memory))
        return memory


def _address(pool: mmap.mmap) -> int:
    return np.frombuffer(pool, np.uint8).ctypes.data


def _register(pool: mmap.mmap) -> bool:
    address = _address(pool)
    with _lock:
        _start_unpinning(torch.cuda.current_device())
        if address not in _users and int(
            torch.cuda.cudart().cudaHostRegister(address, len(pool), _PORTABLE)
        ):
            _clear_last_error()  # Pageable memory works too, more slowly.
            return False
        _users[address] = _users.get(address, 0) + 1
    return True


@functools.cache
def _start_unpinning(device: int) -> None:
    def unpin() -> None:
        torch.cuda.set_device(device)
        while True:
            _unregister(*_dropped.get())

    threading.Thread(target=unpin, name="unpinning", daemon=True).start()


def _unregister(dropped_at: float, pool: mmap.mmap) -> None:
    time.sleep(max(0.0, dropped_at + _LINGER_SECONDS - time.monotonic()))
    address = _address(pool)
    with _lock:
        _users[address] -= 1
        if not _users[address]:
            del _users[address]
            torch.cuda.cudart().cudaHostUnregister(address)


def _clear_last_error() -> None:
    """CUDA would report it at the next launch, so this makes one."""
    with suppress(RuntimeError):
        torch.zeros(1, device="cuda")
