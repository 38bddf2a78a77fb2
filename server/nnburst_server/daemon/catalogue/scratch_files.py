"""Files that the daemon keeps for itself. They are on disk, where they cost no memory."""

import fcntl
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from shutil import copyfile, rmtree

from nnburst_shared.system.driver_folders import LINK_TO_NAMES, PREFIX


class ScratchFile:
    """It has no name, so it goes with this object or this process. Workers open it by `path`."""

    def __init__(self, existing: str = "") -> None:
        try:  # Unlike a file from `tempfile`, this one can be given a name later.
            flags = os.O_RDONLY if existing else os.O_TMPFILE | os.O_RDWR
            self.descriptor = os.open(existing or tempfile.gettempdir(), flags, 0o600)
        except OSError:
            if existing:
                raise
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"


class ScratchFolder:
    """For a model with external weights, which engines find beside it. It goes with this object."""

    def __init__(self, existing: str = "", parent: str | None = None) -> None:
        self.path = existing or tempfile.mkdtemp(prefix=PREFIX, dir=parent)
        self._descriptors: dict[str, int] = {}
        self._restoring = threading.Lock()
        weakref.finalize(self, _remove, self.path, self._descriptors)
        self._lock()

    def place(self, name: str) -> str:
        """The path for a new file."""
        os.makedirs(os.path.dirname(path := os.path.join(self.path, name)), exist_ok=True)
        return path

    def add(self, original: str) -> str:
        """Returns the path of a link to the file, or else of a copy."""
        path = self.place(os.urandom(8).hex())
        try:  # Only with a folder's descriptor does Python follow a link in /proc.
            os.link(original, path, src_dir_fd=self._descriptors[os.curdir])
        except OSError:
            copyfile(original, path)
        return path

    def keep_for(self, names_folder: str) -> str:
        """Has it outlive a daemon that dies, while those names are stored. Returns its path."""
        with suppress(FileExistsError):
            os.symlink(names_folder, os.path.join(self.path, LINK_TO_NAMES))
        return self.path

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
        """A sweep passes over a locked folder, and so does systemd's cleaner."""
        if os.curdir in self._descriptors:
            os.close(self._descriptors.pop(os.curdir))
        self.keep([os.curdir])
        fcntl.flock(self._descriptors[os.curdir], fcntl.LOCK_SH)


def _remove(folder: str, descriptors: dict[str, int]) -> None:
    rmtree(folder, ignore_errors=True)
    for descriptor in descriptors.values():
        os.close(descriptor)
