"""A version as JSON that names its files. Later releases must read what this one writes."""

import math
import os
import shutil
from collections.abc import Callable
from typing import Any

from nnburst_shared.contract import limits
from nnburst_shared.contract.elements import dtype_named
from nnburst_shared.contract.types import PrepareOptions
from nnburst_shared.objects.reads import FileRead, Reads
from nnburst_shared.system.paths import is_installed

from ...backends import DeviceInfo, ModelFile
from ...tensors.weights import Weight, WeightFile
from .object_sources import Caller, ObjectSource
from .object_states import ObjectStates, StateFile
from .scratch_files import ScratchFile, ScratchFolder
from .snapshots import MODEL_NAME, Snapshot
from .sources import Content, Source, StoredBytes, store_file
from .versions import ModelKey, ModelSpec, Version

FORMAT = 1
Record = dict[str, Any]
Keep = Callable[[str | ScratchFolder], str]
"""Has a file or a folder outlive the daemon, and returns where it is then."""

_PLAIN = "name", "number", "idle_limit", "feature_level", "call_timeout", "configured"
_OPTIONS = "threads", "options_json", "signature", "max_batch", "state", "pad"


def write_version(version: Version, keep: Keep) -> Record:
    key, source = version.replicas[0]
    return {
        "format": FORMAT,
        **{field: getattr(version, field) for field in _PLAIN},
        "device": key.device.name,
        "options": {field: getattr(key.options, field) for field in _OPTIONS},
        "option_data": key.option_data and keep(key.option_data.path),
        "object": _write_object(source, keep) if isinstance(source, ObjectSource) else None,
        "model": None if isinstance(source, ObjectSource) else _write_model(source, keep),
    }


def read_version(record: Record, device: DeviceInfo) -> Version:
    given = record["options"]
    replicas = record["object"]["replicas"] if record["object"] else 1
    if type(record["name"]) is not str or not 1 <= replicas <= limits.REPLICAS:
        raise ValueError("its record is damaged")
    # A NaN equals only itself.
    pad = tuple((name, value if value == value else math.nan) for name, value in given["pad"])
    options = PrepareOptions(**given | {"state": tuple(map(tuple, given["state"])), "pad": pad})
    data = _read_bytes(record["option_data"]) if record["option_data"] else None
    if record["object"]:
        sources = _read_object(record["name"], record["object"])
    else:
        sources = [_read_model(record["model"])]
    specs = [ModelSpec(ModelKey(s.identify().digest, device, options, data), s) for s in sources]
    return Version(replicas=specs, **{field: record[field] for field in _PLAIN})


def _write_model(source: Source, keep: Keep) -> Record:
    file, digest, weights = source.identify()
    storage = source.storage[0] if isinstance(source, Snapshot) else None
    table = weights.weights.items() if weights else ()
    state = source.storage[-1] if isinstance(source, Snapshot) else None
    if isinstance(state, StateFile):  # It stays where it is, since a copy would slow each update.
        keep(state.folder)
    return {
        "name": source.name,
        "label": file.label,
        "digest": digest.hex(),
        "folder": keep(storage) if isinstance(storage, ScratchFolder) else None,
        "path": None if isinstance(storage, ScratchFolder) else keep(file.path),
        "external_files": file.external_files,
        "may_map_weights": file.may_map_weights,
        "weights": weights
        and (weights.path if isinstance(state, StateFile) else keep(weights.path)),
        "table": {name: (w.dtype.name, w.shape, w.offset) for name, w in table},
    }


def _read_model(record: Record) -> Source:
    storage: list[Any]
    names = tuple(record["external_files"])
    if folder := record["folder"] or "":
        storage = [ScratchFolder(_own(folder))]
        storage[0].keep([MODEL_NAME, *names])
        path = os.path.join(folder, MODEL_NAME)
    else:
        storage = [ScratchFile(_own(record["path"]))]
        path = storage[0].path
    weights = None
    if record["weights"]:
        storage.append(ScratchFile(_own(record["weights"])))
        rows = record["table"].items()
        table = {n: Weight(dtype_named(dtype), tuple(shape), at) for n, (dtype, shape, at) in rows}
        weights = WeightFile(storage[1].path, table)
    original = Source(path)
    original.name, original.label = record["name"], record["label"]
    file = ModelFile(path, original.label, names, b"", folder, record["may_map_weights"])
    return Snapshot(original, Content(file, bytes.fromhex(record["digest"]), weights), storage)


def _write_object(source: ObjectSource, keep: Keep) -> Record:
    if source.states.files:
        keep(source.states.folder)
    return {
        "recipe": keep(source.path),
        "terms": source.terms,
        "code": {name: digest.hex() for name, digest in source.code.items()},
        "replicas": source.replicas,
        "caller": source.caller,
        "files": [
            read for path, read in source.reads.files.copy().items() if not is_installed(path)
        ],
        "states": [(file.path, sorted(file.keys)) for file in source.states.files],
    }


def _read_object(name: str, record: Record) -> list[Source]:
    states = ObjectStates()
    for path, keys in record["states"]:
        states.add(file := StateFile(states.folder, keys))
        shutil.copyfile(_own(path), file.path)  # A link would be emptied along with the original.
    code = {definition: bytes.fromhex(digest) for definition, digest in record["code"].items()}
    common = name, record["terms"], code, record["replicas"], Caller(*record["caller"])
    (first := ObjectSource(_read_bytes(record["recipe"]), b"", *common)).states = states
    for twin in (twins := first.with_twins(name)):
        twin.reads, twin.is_built = Reads(FileRead(*read) for read in record["files"]), True
    return list(twins)


def _read_bytes(path: str) -> StoredBytes:
    return store_file(_own(path))


def _own(path: str) -> str:
    """If it has been deleted from a public folder, another user could put anything there."""
    if os.lstat(path).st_uid != os.geteuid():
        raise PermissionError(f"another user has taken {path!r}")
    return path
