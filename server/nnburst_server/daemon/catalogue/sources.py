"""Where a model's content is, and the digest that identifies it."""

import hashlib
import os
import stat
import weakref
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError, os_errors, past_limit
from nnburst_shared.contract.types import Pool
from nnburst_shared.graph import wire as graph_wire
from nnburst_shared.system.ownership import SHM_DIRECTORY
from nnburst_shared.system.segments import Segment

from ...backends import ModelFile
from ...memory_file import MemoryFile
from .file_scans import FileScan, scan_file, scan_path
from .keyed_locks import KeyedLocks

_BYTES_LABEL = "the model given as bytes"


class Content(NamedTuple):
    file: ModelFile
    digest: bytes


class Source:
    """A model on disk."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.label = repr(path)
        self.name = PurePath(path).stem

    def identify(self) -> Content:
        digest, external_files = _scan(self.path, self.label, is_model=True)
        for name in external_files:
            label = f"the weights {name!r} of {self.label}"
            if os.path.isabs(name) or ".." in PurePath(name).parts:
                raise InvalidArgumentError(f"{label} lie outside its folder; move them into it")
            path = os.path.join(os.path.dirname(self.path), name)
            digest = hashlib.sha256(digest + _scan(path, label, is_model=False).digest).digest()
        return Content(ModelFile(self.path, self.label, external_files), digest)

    def expect(self, digest: bytes) -> Content:
        content = self.identify()
        if content.digest != digest:
            raise InvalidArgumentError(
                f"{self.label} has changed since it was loaded; load it again to use the new model"
            )
        return content


class Upload(Source):
    """A model that came as bytes. The daemon keeps a copy, so that it can load the model again."""

    def __init__(self, file: MemoryFile, digest: bytes, compiled: bytes) -> None:
        super().__init__(file.path)
        is_graph = os.pread(file.descriptor, len(graph_wire.MARK), 0) == graph_wire.MARK
        self.label = "the graph" if is_graph else _BYTES_LABEL
        self.name = f"{'graph' if is_graph else 'bytes'}-{digest.hex()[:8]}"
        self._file = file
        self._content = Content(ModelFile(self.path, self.label, compiled=compiled), digest)

    def identify(self) -> Content:
        return self._content


_uploads: weakref.WeakValueDictionary[tuple[bytes, bytes], Upload] = weakref.WeakValueDictionary()
_uploading = KeyedLocks()


def upload(head: bytes, pools: Sequence[Pool] = (), compiled: bytes = b"") -> Upload:
    """The content is `head`, and then each pool's. Equal uploads share one copy."""
    size = len(head) + sum(max(0, pool.size) for pool in pools)
    _check_size(_BYTES_LABEL, size, is_model=True)
    with _uploading[size]:  # So that many clients with one model cost only one extra copy.
        file = MemoryFile(head)
        for pool in pools:
            _append(pool, file)
        with open(file.path, "rb") as content:
            digest, external_files = scan_file(content, is_model=True)
        if external_files:
            raise InvalidArgumentError(
                f"{_BYTES_LABEL} keeps weights in {external_files[0]!r}; "
                "load it by its path instead"
            )
        return _uploads.setdefault((digest, compiled), Upload(file, digest, compiled))


def _append(pool: Pool, file: MemoryFile) -> None:
    # The kernel copies it, since reading a mapping that the client shrinks would kill the daemon.
    with open(f"{SHM_DIRECTORY}/{Segment.attach(pool).name}", "rb") as original:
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
