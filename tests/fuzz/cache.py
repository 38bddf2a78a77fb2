"""A cache's model file is refused, or gives options that are checked in turn."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from nnburst_server.daemon.catalogue import cache
from nnburst_server.daemon.rpc.preparation import decode_options
from nnburst_shared.contract.errors import GeneralFailureError
from nnburst_shared.proto import hal_pb2 as pb

from .checks import rewrite

MESSAGE = pb.PrepareModelWithConfigRequest
_folder = tempfile.TemporaryDirectory()
_model, _data = (Path(_folder.name, name) for name in ("model", "data"))
_data.touch()
_CACHE = pb.Cache(
    model_cache=[os.fsencode(_model)], data_cache=[os.fsencode(_data)], token=bytes(32)
)
_MARK, _BODY_AT = b"NNBCACHE", 44


def seeds():
    request = MESSAGE()
    request.device.name = "cpu"
    options = request.model.options
    options.options_json, options.max_batch = '{"a": [1, 2.5, {"b": null}], "logid": "x"}', 4
    options.state["out"], options.pad["ids"].real = "in", 0.5
    cache.save(_CACHE, cache.Entry(request, b"a model", b""))
    return [_model.read_bytes(), request.SerializeToString()]


def run(data):
    """`data` is a whole file, or else the request in one."""
    if data.startswith(_MARK):
        with suppress(GeneralFailureError):
            read(data)
        head, body = data[:12], data[_BODY_AT:]
    else:
        head, lengths = _MARK + (1).to_bytes(4, "little"), len(data).to_bytes(4, "little")
        body = _CACHE.token + hashlib.sha256().digest() + lengths + data
    read(head + hashlib.sha256(body).digest() + body)  # A fuzzer cannot find a checksum.


def read(content):
    rewrite(_model, content)
    request = cache.read(_CACHE, "cpu").request
    hash(decode_options(request.model.options, request.config))
