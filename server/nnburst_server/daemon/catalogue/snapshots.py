"""The daemon's own copy of a model, from which it is loaded whatever happens to its files."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from nnburst_shared.contract.errors import InvalidArgumentError, ResourceExhaustedError, os_errors

from ...backends import ModelFile
from ...system.memory_file import MemoryFile
from .scratch_files import ScratchFile, ScratchFolder
from .sources import Content, Source, WeightOptions

MODEL_NAME = "nnburst-model"
"""Of a model's own file in a folder."""


class Snapshot(Source):
    is_kept = True

    def __init__(self, original: Source, content: Content, storage: Sequence[object]) -> None:
        """`storage` owns the files."""
        super().__init__(content.file.path)
        self.name, self.label = original.name, original.label
        self._content = content
        self.storage = storage

    def identify(self) -> Content:
        if isinstance(folder := self.storage[0], ScratchFolder):
            with storing(self):
                folder.restore()
        return self._content

    def paths(self, file: ModelFile) -> list[str]:
        return []


def snapshot(source: Source) -> Source:
    """It has the digest of the source, unless that changes while it is copied."""
    if source.is_kept:
        return source
    file = source.identify().file
    with storing(source):
        storage: ScratchFile | MemoryFile | ScratchFolder
        if file.external_files:
            storage = ScratchFolder()
            for name in file.external_files:
                shutil.copyfile(os.path.join(file.folder, name), storage.place(name))
            path, folder = shutil.copyfile(file.path, storage.place(MODEL_NAME)), storage.path
            storage.keep([MODEL_NAME, *file.external_files])
        else:
            storage = scratch_copy(lambda path: shutil.copyfile(file.path, path))
            path, folder = storage.path, ""
    # Weights that the options supply have no file, here as in the original.
    weights = WeightOptions(folder or os.devnull, are_supplied=True)
    copied, digest, _ = Source(path, weights).identify()
    if copied.external_files != file.external_files:
        raise InvalidArgumentError(f"{source.label} changed while it was read; try again")
    return Snapshot(source, Content(replace(file, path=path, folder=folder), digest), [storage])


def scratch_copy(write: Callable[[str], object]) -> ScratchFile | MemoryFile:
    """In memory, if the machine has no folder for temporary files, or no room in it."""
    try:
        write((on_disk := ScratchFile()).path)
        return on_disk
    except OSError:
        write((in_memory := MemoryFile()).path)
        return in_memory


def storing(source: Source) -> AbstractContextManager[None]:
    return os_errors(f"cannot keep a copy of {source.label} in TMPDIR", ResourceExhaustedError)
