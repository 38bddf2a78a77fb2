"""Tells whether a name has switched, when the driver's reply is late. hal.proto has the rules."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nnburst_shared.contract.errors import ResourceExhaustedError, os_errors
from nnburst_shared.system import ownership, waiting
from nnburst_shared.system.lockfile import remove

_CHECK_SECONDS = 0.005


class Receipt:
    def __init__(self, path: str, descriptor: int) -> None:
        self.name = os.path.basename(path)
        self._path = path
        self._descriptor = descriptor

    def withdraw(self) -> int:
        """Returns the version that the name has switched to. After 0, it never will."""
        while True:  # A blocking lock would stall other green threads.
            with suppress(BlockingIOError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(self._path)
                return os.fstat(self._descriptor).st_size
            waiting.sleep(_CHECK_SECONDS)


@contextmanager
def new_receipt() -> Iterator[Receipt]:
    with os_errors(f"cannot make a file in {ownership.SHM_DIRECTORY}", ResourceExhaustedError):
        claim = ownership.claim()
        path = f"{claim.path}-{os.urandom(8).hex()}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        yield Receipt(path, descriptor)
    finally:
        remove(path)
        os.close(descriptor)
