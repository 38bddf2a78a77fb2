"""Where a model's content is, and the digest that identifies it."""

import hashlib
import os
import stat
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import BinaryIO, NamedTuple

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError, os_errors, past_limit
from nnburst_shared.contract.types import Pool
from nnburst_shared.graph import wire as graph_wire
from nnburst_shared.system.ownership import SHM_DIRECTORY
from nnburst_shared.system.segments import Segment

from ...backends import ModelFile
from ...system.memory_file import MemoryFile
from ...tensors.weights import WeightFile
from .file_scans import FileScan, scan_file, scan_path
from .keyed_locks import KeyedLocks

_BYTES_LABEL = "the model given as bytes"
_FOLDER_OPTION = "session.model_external_initializers_file_folder_path"
_WEIGHT_OPTIONS = {"add_external_initializers", "add_external_initializers_from_files_in_memory"}


class Content(NamedTuple):
    file: ModelFile
    digest: bytes
    weights: WeightFile | None = None
    """They take the place of the file's own."""


class WeightOptions(NamedTuple):
    """What a model's options say about its external weights."""

    folder: str = ""
    """Where they are, if not beside the model."""
    are_supplied: bool = False
    """Whether the options bring some of them, so that a file may be missing."""

    @classmethod
    def read(cls, options: Mapping[str, object]) -> "WeightOptions":
        folder = options.get(_FOLDER_OPTION, "")
        if not isinstance(folder, str) or (folder and not os.path.isabs(folder)):
            raise InvalidArgumentError(f"{_FOLDER_OPTION} must be an absolute path")
        return cls(folder, not _WEIGHT_OPTIONS.isdisjoint(options))


_BESIDE_THE_MODEL = WeightOptions()


class Source:
    """A model on disk."""

    is_kept = False
    """Whether all of it is the daemon's own copy, which never changes or goes."""

    def __init__(self, path: str, weights: WeightOptions = _BESIDE_THE_MODEL) -> None:
        self.path = path
        self.label = repr(path)
        self.name = PurePath(path).stem
        self._weights = weights

    def identify(self) -> Content:
        scan = _scan(self.path, self.label, is_model=True)
        return self._with_weights(scan, self._weights.folder or os.path.dirname(self.path))

    def expect(self, digest: bytes) -> Content:
        content = self.identify()
        if content.digest != digest:
            raise InvalidArgumentError(
                f"{self.label} has changed since it was loaded; load it again to use the new model"
            )
        return content

    def paths(self, file: ModelFile) -> list[str]:
        """Where a client finds the model's file, and then its external weights."""
        weights = (os.path.join(os.path.dirname(self.path), name) for name in file.external_files)
        return [self.path, *weights]

    def _with_weights(self, scan: FileScan, folder: str) -> Content:
        digest, found = scan.digest, []
        for name in scan.external_files:
            label, path = f"the weights {name!r} of {self.label}", os.path.join(folder, name)
            if self._weights.are_supplied and not (folder and os.path.exists(path)):
                continue
            if not folder:
                raise InvalidArgumentError(
                    f"{self.label} keeps weights in {name!r}; load it by its path instead"
                )
            if os.path.isabs(name) or ".." in PurePath(name).parts:
                raise InvalidArgumentError(f"{label} lie outside its folder; move them into it")
            digest = hashlib.sha256(digest + _scan(path, label, is_model=False).digest).digest()
            found.append(name)
        return Content(ModelFile(self.path, self.label, tuple(found), folder=folder), digest)


class StoredBytes(MemoryFile):
    """What a client has sent. The daemon keeps a copy, so that it can load the model again."""

    scan: FileScan


class Upload(Source):
    """A model that came as bytes."""

    def __init__(self, stored: StoredBytes, compiled: bytes, weights: WeightOptions) -> None:
        super().__init__(stored.path, weights)
        is_graph = os.pread(stored.descriptor, len(graph_wire.MARK), 0) == graph_wire.MARK
        self.label = "the graph" if is_graph else _BYTES_LABEL
        self.name = f"{'graph' if is_graph else 'bytes'}-{stored.scan.digest.hex()[:8]}"
        self._stored = stored
        self._compiled = compiled
        self.is_kept = not (stored.scan.external_files and weights.folder)

    def identify(self) -> Content:
        file, digest, _ = self._with_weights(self._stored.scan, self._weights.folder)
        return Content(replace(file, compiled=self._compiled), digest)

    def paths(self, file: ModelFile) -> list[str]:
        return []


_stored: weakref.WeakValueDictionary[FileScan, StoredBytes] = weakref.WeakValueDictionary()
_storing = KeyedLocks()


def upload(
    head: bytes,
    pools: Sequence[Pool] = (),
    compiled: bytes = b"",
    weights: WeightOptions = _BESIDE_THE_MODEL,
) -> Upload:
    """The content is `head`, and then each pool's."""
    _check_size(_BYTES_LABEL, len(head) + sum(max(0, pool.size) for pool in pools), is_model=True)
    return Upload(store(head, pools, is_model=True), compiled, weights)


def store(head: bytes, pools: Sequence[Pool], is_model: bool) -> StoredBytes:
    """Equal contents share one copy, which is then the same object."""
    # So that many clients with one content cost only one extra copy.
    with _storing[len(head) + sum(pool.size for pool in pools)]:
        file = StoredBytes(head)
        for pool in pools:
            _append(pool, file)
        with open(file.path, "rb") as content:
            file.scan = scan_file(content, is_model)
        return _stored.setdefault(file.scan, file)


def store_file(path: str) -> StoredBytes:
    with open(path, "rb") as file:
        return store(file.read(), (), is_model=False)


def open_pool(pool: Pool) -> BinaryIO:
    """Read it as a file. Reading a mapping that the client shrinks would kill the daemon."""
    return open(f"{SHM_DIRECTORY}/{Segment.attach(pool).name}", "rb")


def _append(pool: Pool, file: MemoryFile) -> None:
    with open_pool(pool) as original:
        left = pool.size
        while left and (sent := os.sendfile(file.descriptor, original.fileno(), None, left)):
            left -= sent


def _scan(path: str, label: str, is_model: bool) -> FileScan:
    if "\0" in path:
        raise InvalidArgumentError(f"cannot read {label}: a path cannot hold a null byte")
    with os_errors(f"cannot read {label}", InvalidArgumentError):
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise InvalidArgumentError(f"{label} is not a file")
        _check_size(label, found.st_size, is_model)
        return scan_path(path, is_model)


def _check_size(label: str, size: int, is_model: bool) -> None:
    limit = limits.MODEL_FILE_BYTES if is_model else limits.EXTERNAL_WEIGHTS_BYTES
    if size > limit:
        raise past_limit(f"bytes in {label}", size, limit)
    if is_model and not size:
        raise InvalidArgumentError(f"{label} is empty")
