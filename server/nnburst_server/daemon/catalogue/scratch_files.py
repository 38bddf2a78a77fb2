"""Files that the daemon keeps for itself. They are on disk, where they cost no memory."""

import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from shutil import rmtree

from nnburst_shared.system import memfd
from nnburst_shared.system.lockfile import LockFile

_FOLDER_PREFIX = "nnburst-version-"


class ScratchFile:
    """It has no name, so it goes with this object or this process. Workers open it by `path`."""

    def __init__(self, is_in_memory: bool = False) -> None:
        if is_in_memory:
            self.descriptor = memfd.create("nnburst-model")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"


class ScratchFolder:
    """For external weights, which engines find by their names. It goes with this object."""

    def __init__(self) -> None:
        self._lock = LockFile(f"{tempfile.gettempdir()}/{_FOLDER_PREFIX}{os.urandom(8).hex()}.lock")
        self.path = self._lock.path.removesuffix(".lock")
        os.mkdir(self.path, 0o700)
        weakref.finalize(self, _remove, self._lock)

    def place(self, name: str) -> str:
        """The path for a new file."""
        os.makedirs(os.path.dirname(path := os.path.join(self.path, name)), exist_ok=True)
        return path


def sweep() -> None:
    """Removes the folders of this user's drivers that were killed."""
    with suppress(OSError):
        for lock in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*.lock"):
            with suppress(OSError):  # Its driver lives.
                if lock.lstat().st_uid == os.geteuid():
                    _remove(LockFile(str(lock)))


def _remove(lock: LockFile) -> None:
    rmtree(lock.path.removesuffix(".lock"), ignore_errors=True)
    lock.release()
