"""Where a model's content is, and the digest that identifies it."""

import functools
import hashlib
import os
import stat
import time
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError, os_errors, past_limit
from nnburst_shared.contract.types import Pool
from nnburst_shared.graph import wire as graph_wire
from nnburst_shared.system.ownership import SHM_DIRECTORY
from nnburst_shared.system.segments import Segment

from ... import onnx_outline
from ...backends import ModelFile
from ...memory_file import MemoryFile

# File times are coarse: a second write this soon may leave the stamp as it was.
_SETTLED_NS = 50_000_000


class _Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int


class Content(NamedTuple):
    file: ModelFile
    digest: bytes


class Source:
    """A model on disk. Its files are read again only when they have changed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.label = repr(path)
        self.name = PurePath(path).stem

    def identify(self) -> Content:
        digest, external_files = self._read(self.path, self.label, is_model=True)
        for name in external_files:
            label = f"the weights {name!r} of {self.label}"
            if os.path.isabs(name) or ".." in PurePath(name).parts:
                raise InvalidArgumentError(f"{label} lie outside its folder; move them into it")
            path = os.path.join(os.path.dirname(self.path), name)
            digest = hashlib.sha256(digest + self._read(path, label, is_model=False)[0]).digest()
        return Content(ModelFile(self.path, self.label, external_files), digest)

    def expect(self, digest: bytes) -> Content:
        content = self.identify()
        if content.digest != digest:
            raise InvalidArgumentError(
                f"{self.label} has changed since it was loaded; load it again to use the new model"
            )
        return content

    def _read(self, path: str, label: str, is_model: bool) -> tuple[bytes, tuple[str, ...]]:
        if "\0" in path:
            raise InvalidArgumentError(f"cannot read {label}: a path cannot hold a null byte")
        with os_errors(f"cannot read {label}", InvalidArgumentError):
            found = os.stat(path)
            if not stat.S_ISREG(found.st_mode):
                raise InvalidArgumentError(f"{label} is not a file")
            _check_size(label, found.st_size, is_model)
            stamp = _Stamp(
                found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
            )
            settled = time.time_ns() - stamp.changed > _SETTLED_NS
            return (_scan if settled else _scan.__wrapped__)(path, stamp, is_model)


class Upload(Source):
    """A model that came as bytes. The daemon keeps a copy, for the workers that replace its own."""

    def __init__(self, head: bytes, pools: Sequence[Pool] = (), compiled: bytes = b"") -> None:
        """Its content is `head`, and then each pool's."""
        label = "the model given as bytes"
        _check_size(label, len(head) + sum(max(0, pool.size) for pool in pools), is_model=True)
        self._file = file = MemoryFile(head)
        for pool in pools:
            # Through the kernel: reading a mapping that the client shrinks would kill the daemon.
            with open(f"{SHM_DIRECTORY}/{Segment.attach(pool).name}", "rb") as original:
                left = pool.size
                while left and (
                    sent := os.sendfile(file.descriptor, original.fileno(), None, left)
                ):
                    left -= sent
        super().__init__(file.path)
        is_graph = os.pread(file.descriptor, len(graph_wire.MARK), 0) == graph_wire.MARK
        self.label = "the graph" if is_graph else label
        digest, external_files = self._read(self.path, self.label, is_model=True)
        if external_files:
            raise InvalidArgumentError(
                f"{label} keeps weights in {external_files[0]!r}; load it by its path instead"
            )
        self.name = f"{'graph' if is_graph else 'bytes'}-{digest.hex()[:8]}"
        self._content = Content(ModelFile(self.path, self.label, compiled=compiled), digest)

    def identify(self) -> Content:
        return self._content


def _check_size(label: str, size: int, is_model: bool) -> None:
    limit = limits.MODEL_FILE_BYTES if is_model else limits.EXTERNAL_WEIGHTS_BYTES
    if size > limit:
        raise past_limit(f"bytes in {label}", size, limit)
    if is_model and not size:
        raise InvalidArgumentError(f"{label} is empty")


@functools.lru_cache(maxsize=4096)
def _scan(path: str, stamp: _Stamp, is_model: bool) -> tuple[bytes, tuple[str, ...]]:
    """A file's digest and, for a model, the other files that it needs."""
    # Read, not mapped: a file that is being overwritten must not kill the daemon with SIGBUS.
    with open(path, "rb") as file:
        if not is_model:
            return hashlib.file_digest(file, "sha256").digest(), ()
        content = file.read()
    return hashlib.sha256(content).digest(), tuple(onnx_outline.external_files(content))
