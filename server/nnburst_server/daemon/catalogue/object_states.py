"""The states that updates have brought. They lie in shared memory."""

import os
import weakref
from collections.abc import Iterable
from contextlib import suppress

from nnburst_shared.system.ownership import SHM_DIRECTORY

from .scratch_files import ScratchFolder

_SPARE = "spare"


class StateFile:
    """When nothing needs it any more it becomes the spare, which a client may fill again."""

    def __init__(self, folder: ScratchFolder, keys: Iterable[str]) -> None:
        self.keys, self.folder = frozenset(keys), folder
        self.path = os.path.join(folder.path, os.urandom(8).hex())
        self.offer = f"{self.path}-offer"
        """Its name until a worker takes it or the daemon withdraws it, by renaming it."""
        weakref.finalize(self, _recycle, folder, self.path, self.offer)

    def withdraw(self) -> bool:
        """False if a worker has taken it."""
        with suppress(FileNotFoundError):
            os.rename(self.offer, self.path)
            return True
        return False


class ObjectStates:
    """All replicas of one object have the same."""

    def __init__(self) -> None:
        self.files: list[StateFile] = []
        """To be loaded in this order. The list is replaced, and never changed."""
        self.updates = 0
        self._folder: ScratchFolder | None = None

    @property
    def folder(self) -> ScratchFolder:
        if not self._folder:
            self._folder = ScratchFolder(parent=SHM_DIRECTORY)
            weakref.finalize(self._folder, _free, f"{self._folder.path}/{_SPARE}")
        return self._folder

    @property
    def spare(self) -> str:
        return os.path.relpath(f"{self.folder.path}/{_SPARE}", SHM_DIRECTORY)

    def add(self, newest: StateFile) -> None:
        """An earlier one stays only if it has a key that no later one has."""
        kept, replaced = [newest], set(newest.keys)
        for file in reversed(self.files):
            if not file.keys <= replaced:
                kept.insert(0, file)
                replaced |= file.keys
        self.files = kept
        self.updates += 1


def _recycle(folder: ScratchFolder, *names: str) -> None:
    _free(spare := f"{folder.path}/{_SPARE}")
    for name in names:
        with suppress(OSError):
            os.rename(name, spare)


def _free(path: str) -> None:
    """Clients and workers keep it mapped, so only emptying it frees its pages."""
    with suppress(OSError), open(path, "r+b") as file:
        os.unlink(path)  # This fails if a client has just taken it.
        file.truncate()
