"""Tells callers whether a replica is free, through locks on the bytes of a file.

The kernel drops a process's locks when it dies, so nothing here can be left wrong.
"""

import fcntl
import os
import struct

from ..system.ownership import SHM_DIRECTORY

ALIVE, RUNNING, STREAMING, QUEUE = range(4)
"""The worker locks the first three bytes. Callers lock later ones."""

_GET, _SET = 36, 37  # F_OFD_GETLK and F_OFD_SETLK, whose names some builds of Python lack.
_LOCK = struct.Struct("hhqqi4x")


class Occupancy:
    """Each instance is an owner of locks of its own."""

    def __init__(self, name: str) -> None:
        self._descriptor = os.open(f"{SHM_DIRECTORY}/{name}", os.O_RDWR | os.O_NOFOLLOW)

    def take(self, byte: int) -> bool:
        try:
            fcntl.fcntl(self._descriptor, _SET, _LOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def drop(self, byte: int, count: int = 1) -> None:
        fcntl.fcntl(self._descriptor, _SET, _LOCK.pack(fcntl.F_UNLCK, 0, byte, count, 0))

    def is_taken(self, byte: int, count: int = 1) -> bool:
        """Whether another owner has any of these bytes."""
        found = fcntl.fcntl(self._descriptor, _GET, _LOCK.pack(fcntl.F_WRLCK, 0, byte, count, 0))
        return bool(_LOCK.unpack(found)[0] != fcntl.F_UNLCK)

    def close(self) -> None:
        self.drop(0, 0)  # All of them: a child that was forked meanwhile would keep them.
        os.close(self._descriptor)

    def _after_fork(self) -> None:
        """A child that kept a worker's locks would make a dead replica look busy."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
