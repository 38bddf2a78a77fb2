"""POSIX shared-memory segments."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory
from typing import Self

from ..contract import limits
from ..contract.errors import InvalidArgumentError, ResourceExhaustedError, os_errors, past_limit
from ..contract.types import Pool
from ..contract.validation import check_pool
from . import ownership
from .finalizers import Finalizer
from .lockfile import LockFile, remove
from .mapping import map_file
from .ownership import SHM_DIRECTORY


class Segment(SharedMemory):
    """A SharedMemory that is safe to share.

    The resource tracker never hears of it, on any Python version: it would unlink segments that
    were only attached. Its pages are reserved, so that a full /dev/shm is an error and not a
    SIGBUS. Its mapping lasts as long as any view of it, so no array dangles.
    """

    def __init__(self, name: str, descriptor: int, size: int) -> None:
        # The base constructor is skipped, since it is what calls the tracker.
        self.mapping = map_file(descriptor, size)
        self.inode = os.fstat(descriptor).st_ino
        self._name, self._size = f"/{name}", size
        self._unlink: Callable[[], None] | None = None

    @classmethod
    def create(cls, size: int) -> Self:
        """A new segment, whose name goes with this object or this process."""
        if size > limits.MEMORY_BYTES_PER_CLIENT:
            raise past_limit("bytes of shared memory", size, limits.MEMORY_BYTES_PER_CLIENT)
        with os_errors(f"cannot create shared memory in {SHM_DIRECTORY}", ResourceExhaustedError):
            claim = ownership.claim()
            path = f"{claim.path}-{os.urandom(8).hex()}"
            try:
                with open(path, "x+b", buffering=0, opener=_open_private) as file:
                    _reserve(file.fileno(), size, needed=size)
                    segment = cls(os.path.basename(path), file.fileno(), size)
                segment._unlink = Finalizer(segment, _remove, path, claim)
            except BaseException:
                remove(path)
                raise
        return segment

    @classmethod
    def attach(cls, pool: Pool) -> Self:
        check_pool(pool)
        name = pool.name.lstrip("/")
        with (
            os_errors(f"cannot open pool {name!r} in {SHM_DIRECTORY}", InvalidArgumentError),
            open(f"{SHM_DIRECTORY}/{name}", "r+b", buffering=0, opener=_open_private) as file,
        ):
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode) or found.st_uid != os.geteuid():
                raise InvalidArgumentError(f"pool {name!r} is not shared memory of this user")
            _check_size(name, found.st_size, pool.size)
            if (missing := pool.size - found.st_blocks * 512) > 0:
                _reserve(file.fileno(), pool.size, needed=missing)
            return cls(name, file.fileno(), pool.size)

    @property
    def buf(self) -> memoryview:
        return memoryview(self.mapping)

    def check_not_shrunk(self) -> None:
        with suppress(FileNotFoundError):  # Its owner has removed the name.
            if (found := os.stat(f"{SHM_DIRECTORY}/{self.name}")).st_ino == self.inode:
                _check_size(self.name, found.st_size, self.size)

    def close(self) -> None:
        """Does nothing: the mapping goes with its last view."""

    def unlink(self) -> None:
        """Removes the name, if this process created it."""
        if self._unlink:
            self._unlink()


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _remove(path: str, claim: LockFile) -> None:
    remove(path)  # `claim` is passed only to live until now.


def _check_size(name: str, actual: int, stated: int) -> None:
    if actual < stated:
        raise InvalidArgumentError(f"pool {name!r} has {actual} bytes, not the {stated} stated")


def _reserve(descriptor: int, size: int, needed: int) -> None:
    space = os.fstatvfs(descriptor)
    if not space.f_blocks or needed <= space.f_bavail * space.f_frsize:  # No blocks: no limit.
        try:
            return os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        space = os.fstatvfs(descriptor)
    raise ResourceExhaustedError(
        f"{SHM_DIRECTORY} is too small: {needed} bytes needed, {space.f_bavail * space.f_frsize} "
        "bytes free; free some, or enlarge it (Docker: --shm-size)"
    )
