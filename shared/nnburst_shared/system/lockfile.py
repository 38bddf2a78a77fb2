"""A file that stands for a live process: the kernel drops its lock when the process dies."""

import fcntl
import os
from contextlib import suppress

from . import forking
from .finalizers import Finalizer


class LockFile:
    """Holds `path` until released or collected. Raises BlockingIOError if another holds it."""

    def __init__(self, path: str) -> None:
        self.path = path
        descriptor = _lock(path)
        self._identity = os.fstat(descriptor)
        self._close = Finalizer(self, os.close, descriptor, in_children=True)
        # Finalisers run newest first, so the name goes while the lock is still held.
        self._remove = Finalizer(self, _remove_if_same, path, self._identity)
        forking.watch(self)

    @property
    def held(self) -> bool:
        return self._close.is_pending

    @property
    def is_in_place(self) -> bool:
        """False once somebody has deleted or replaced the file."""
        return _is_same(self.path, self._identity)

    def release(self) -> None:
        self._remove()
        self._close()

    def _after_fork(self) -> None:
        self._close()  # Or the child would keep the lock after its parent's death.


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _is_same(path: str, identity: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.lstat(path), identity)
    except OSError:
        return False


def _remove_if_same(path: str, identity: os.stat_result) -> None:
    if _is_same(path, identity):
        remove(path)


def _lock(path: str) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        if os.fstat(descriptor).st_nlink:  # Otherwise its last holder removed it meanwhile.
            return descriptor
        os.close(descriptor)
