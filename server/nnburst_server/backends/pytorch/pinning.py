"""On CUDA, importing a pool means registering it as pinned memory."""

import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np
import torch

from nnburst_shared.contract.types import Array

_PORTABLE = 1
_lock = threading.RLock()
_users: dict[int, int] = {}


class Pin:
    """Keeps the pool that an array lies in pinned, and mapped. Other memory is left as it is."""

    def __init__(self, array: Array) -> None:
        base: object = array
        while isinstance(base, np.ndarray | memoryview):
            base = base.obj if isinstance(base, memoryview) else base.base
        if isinstance(base, mmap.mmap) and _register(base):
            weakref.finalize(self, _unregister, base)


def _address(pool: mmap.mmap) -> int:
    return np.frombuffer(pool, np.uint8).ctypes.data


def _register(pool: mmap.mmap) -> bool:
    address = _address(pool)
    with _lock:
        if address not in _users and int(
            torch.cuda.cudart().cudaHostRegister(address, len(pool), _PORTABLE)
        ):
            _clear_last_error()  # Pageable memory works too, more slowly.
            return False
        _users[address] = _users.get(address, 0) + 1
    return True


def _unregister(pool: mmap.mmap) -> None:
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
