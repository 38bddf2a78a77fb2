"""Files that the daemon keeps for itself. They are on disk, where they cost no memory."""

import fcntl
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from shutil import copyfile, rmtree

_FOLDER_PREFIX = "nnburst-version-"


class ScratchFile:
    """It has no name, so it goes with this object or this process. Workers open it by `path`."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"


class ScratchFolder:
    """For a model with external weights, which engines find beside it. It goes with this object."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix=_FOLDER_PREFIX)
        self._descriptors: dict[str, int] = {}
        self._restoring = threading.Lock()
        weakref.finalize(self, _remove, self.path, self._descriptors)
        self._lock()

    def place(self, name: str) -> str:
        """The path for a new file."""
        os.makedirs(os.path.dirname(path := os.path.join(self.path, name)), exist_ok=True)
        return path

    def keep(self, names: Iterable[str]) -> None:
        """Holds these files open, for `restore`."""
        for name in names:
            self._descriptors[name] = os.open(os.path.join(self.path, name), os.O_RDONLY)

    def restore(self) -> None:
        """Puts back what a cleaner of temporary files has deleted."""
        with self._restoring:
            if not os.path.isdir(self.path):
                os.makedirs(self.path, 0o700)
                self._lock()
            if os.lstat(self.path).st_uid != os.geteuid():
                raise PermissionError(f"another user has taken {self.path}")
            for name, descriptor in self._descriptors.items():
                if not os.path.exists(os.path.join(self.path, name)):
                    copyfile(f"/proc/self/fd/{descriptor}", part := self.place(f"{name}.part"))
                    os.rename(part, self.place(name))

    def _lock(self) -> None:
        """`sweep` passes over a locked folder, and so does systemd's cleaner."""
        if os.curdir in self._descriptors:
            os.close(self._descriptors.pop(os.curdir))
        self.keep([os.curdir])
        fcntl.flock(self._descriptors[os.curdir], fcntl.LOCK_SH)


def sweep() -> None:
    """Removes the folders of this user's drivers that were killed."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
            with suppress(OSError), ExitStack() as cleanup:  # Its driver lives.
                cleanup.callback(os.close, descriptor := os.open(folder, os.O_DIRECTORY))
                # An empty one may be so new that its driver has yet to lock it.
                if os.fstat(descriptor).st_uid == os.geteuid() and os.listdir(descriptor):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    rmtree(folder)


def _remove(folder: str, descriptors: dict[str, int]) -> None:
    rmtree(folder, ignore_errors=True)
    for descriptor in descriptors.values():
        os.close(descriptor)
