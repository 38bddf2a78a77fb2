"""The compilation cache's two files. docs/hal.md has the format."""

import hashlib
import os
import stat
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import GeneralFailureError, InvalidArgumentError, os_errors
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.lockfile import remove
from nnburst_shared.system.paths import is_process_relative

FILES_OF_EACH_KIND = 1
_MARK, _VERSION = b"NNBCACHE", 1
_TOKEN_BYTES = 32
_HEADER = struct.Struct("<8sI32s")  # mark, version, checksum of the rest
_FIELDS = struct.Struct("<32s32sI")  # token, checksum of the data cache, length of the request
_LARGEST_FILE = limits.MODEL_FILE_BYTES + 2 * limits.MESSAGE_BYTES


class Entry(NamedTuple):
    request: pb.PrepareModelWithConfigRequest
    """It has the device's name and the options, but no model."""
    model: bytes
    compiled: bytes


def is_requested(cache: pb.Cache) -> bool:
    return bool(cache.model_cache or cache.data_cache)


def paths_of(cache: pb.Cache) -> tuple[Path, Path]:
    if (len(cache.model_cache), len(cache.data_cache)) != (FILES_OF_EACH_KIND,) * 2:
        raise InvalidArgumentError("a cache is one model file and one data file")
    if len(cache.token) != _TOKEN_BYTES:
        raise InvalidArgumentError(f"a cache token has 32 bytes, not {len(cache.token)}")
    model, data = cache.model_cache[0], cache.data_cache[0]
    if model == data or not all(os.path.isabs(p) and b"\0" not in p for p in (model, data)):
        raise InvalidArgumentError("a cache's files need absolute paths of their own")
    if any(is_process_relative(os.fsdecode(path)) for path in (model, data)):
        raise InvalidArgumentError("a cache's files are replaced by name, so give their own paths")
    return Path(os.fsdecode(model)), Path(os.fsdecode(data))


def save(cache: pb.Cache, entry: Entry) -> None:
    model_path, data_path = paths_of(cache)
    request = entry.request.SerializeToString()
    fields = _FIELDS.pack(cache.token, hashlib.sha256(entry.compiled).digest(), len(request))
    body = fields + request + entry.model
    _replace(data_path, entry.compiled)
    _replace(model_path, _HEADER.pack(_MARK, _VERSION, hashlib.sha256(body).digest()) + body)


def read(cache: pb.Cache, device: str) -> Entry:
    model_path, data_path = paths_of(cache)

    def refusal(reason: str) -> GeneralFailureError:
        return GeneralFailureError(
            f"the cache {str(model_path)!r} {reason}; prepare the model anew"
        )

    content = memoryview(_read(model_path))
    if len(content) < _HEADER.size + _FIELDS.size or content[: len(_MARK)] != _MARK:
        raise refusal("is not this driver's")
    (_, version, checksum), body = _HEADER.unpack_from(content), content[_HEADER.size :]
    if version != _VERSION:
        raise refusal(f"has the format {version}, and this driver reads {_VERSION}")
    if hashlib.sha256(body).digest() != checksum:
        raise refusal("is damaged")
    token, data_checksum, length = _FIELDS.unpack_from(body)
    if token != cache.token:
        raise refusal("was saved under another token")
    try:
        request = pb.PrepareModelWithConfigRequest.FromString(bytes(body[_FIELDS.size :][:length]))
    except DecodeError:
        raise refusal("is damaged") from None
    if request.device.name != device:
        raise refusal(f"was saved for the device {request.device.name!r}")
    if hashlib.sha256(compiled := _read(data_path)).digest() != data_checksum:
        raise refusal(f"has a data file {str(data_path)!r} that is damaged, or another cache's")
    return Entry(request, bytes(body[_FIELDS.size + length :]), compiled)


def _read(path: Path) -> bytes:
    with os_errors(f"cannot read the cache {str(path)!r}", GeneralFailureError):
        found = path.stat()
        if not stat.S_ISREG(found.st_mode) or found.st_size > _LARGEST_FILE:
            raise GeneralFailureError(f"{str(path)!r} is no cache file")
        return path.read_bytes()


def _replace(path: Path, content: bytes) -> None:
    with os_errors(f"cannot write the cache {str(path)!r}", GeneralFailureError):
        if path.exists() and not path.is_file():
            raise GeneralFailureError(f"{str(path)!r} is no file")
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".nnburst-")
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(draft, path)
        finally:
            remove(draft)
