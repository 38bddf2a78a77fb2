"""Reads what a preparation's messages ask for."""

import json
import math
import os

from nnburst_shared.contract import limits, wire
from nnburst_shared.contract.errors import InvalidArgumentError, past_limit
from nnburst_shared.contract.types import ExecutionPreference, Pool, PrepareOptions, Priority
from nnburst_shared.contract.validation import check_hints, check_pool
from nnburst_shared.graph import wire as graph_wire
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.paths import is_process_relative

from ...backends import DeviceInfo
from ..catalogue.object_sources import Caller, ObjectSource
from ..catalogue.sources import Source, StoredBytes, WeightOptions, store, upload
from ..catalogue.versions import Overlay
from ..clients.prepared_model import SchedulingHints
from ..driver import Driver


class FileNotVisibleError(Exception):
    """The daemon does not see the file that the client sees at the path."""


def decode_source(model: pb.Model, driver: Driver) -> tuple[Source, bytes]:
    models = driver.models
    file, weights = model.file, WeightOptions.read(_engine_options(model.options))
    match file.WhichOneof("source") or model.WhichOneof("kind"):
        case "python_object":
            wanted = _decode_object(model.python_object)
            return wanted, wanted.identify().digest
        case "served_name" if model.digest and not file.served_name:
            return models.find_loaded(model.digest), model.digest
        case "served_name":
            key, source = driver.names.get(file.served_name).version.spec_for(Overlay())
            return source, model.digest or key.digest
        case "graph":
            pools = [Pool(pool.name, pool.size) for pool in model.graph.pools]
            for pool in model.graph.pools:
                pool.ClearField("name")  # Or equal graphs would differ.
            source = upload(graph_wire.pack(model.graph), pools)
        case "content":
            source = upload(b"", [Pool(file.content.name, file.content.size)], weights=weights)
        case "path" if os.path.isabs(file.path):
            source = Source(_checked_path(file), weights)
        case _:
            raise InvalidArgumentError("a model needs a graph, an absolute path, content or a name")
    # A digest that the client names is checked only if the model has to be loaded.
    return source, model.digest or source.identify().digest


def _decode_object(given: pb.PythonObject) -> ObjectSource:
    if not 1 <= given.replicas <= limits.REPLICAS:
        raise InvalidArgumentError(f"replicas must be 1 to {limits.REPLICAS}, not {given.replicas}")
    entries = [os.fsdecode(entry).partition("=") for entry in given.environment]
    texts = *given.environment, *given.search_path, given.interpreter
    if any(b"\0" in text for text in texts) or not all(name for name, *_ in entries):
        raise InvalidArgumentError("an environment's entries are NAME=VALUE, without null bytes")
    if not os.access(interpreter := os.fsdecode(given.interpreter), os.X_OK):
        raise InvalidArgumentError(
            f"the driver cannot run the caller's Python, {interpreter!r}; give both the same "
            "files, or put the object in the driver's config and share it by name"
        )
    search_path = list(map(os.fsdecode, given.search_path))
    if given.content.size > limits.MODEL_FILE_BYTES:
        raise past_limit("bytes of a factory", given.content.size, limits.MODEL_FILE_BYTES)
    check_pool(pool := Pool(given.content.name, given.content.size))
    return ObjectSource(
        store(b"", [pool], is_model=False),
        given.identity,
        given.label,
        dict(given.terms),
        dict(given.code),
        given.replicas,
        Caller(interpreter, search_path, {name: value for name, _, value in entries}),
    )


def _checked_path(file: pb.ModelFile) -> str:
    if is_process_relative(path := os.fsdecode(file.path)):
        raise InvalidArgumentError(
            f"{path!r} leads through /proc/self, which is the driver's here; "
            "give the file's own path, or its content"
        )
    if file.HasField("stamp"):
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            raise FileNotVisibleError from None
        if (found.st_size, found.st_mtime_ns) != (file.stamp.size, file.stamp.modified_ns):
            raise FileNotVisibleError
    return path


def decode_scheduling(config: pb.PrepareModelConfig) -> SchedulingHints:
    preference, priority = SchedulingHints()
    try:
        return SchedulingHints(
            ExecutionPreference(config.preference) if config.HasField("preference") else preference,
            Priority(config.priority) if config.HasField("priority") else priority,
        )
    except ValueError as error:
        raise InvalidArgumentError(f"a preference or priority is 0, 1 or 2: {error}") from None


def decode_options(given: pb.EngineOptions, config: pb.PrepareModelConfig) -> PrepareOptions:
    if not 0 <= given.threads <= limits.THREADS:
        raise InvalidArgumentError(f"threads must be 1 to {limits.THREADS}, not {given.threads}")
    if not 0 <= given.max_batch <= limits.BATCH_ROWS:
        raise InvalidArgumentError(
            f"max_batch must be 1 to {limits.BATCH_ROWS}, not {given.max_batch}"
        )
    engine_options = _engine_options(given)
    hints = wire.decode_hints(config.compilation_hints)
    prefixes = wire.decode_prefixes(config.extension_name_to_prefix)
    check_hints(hints, prefixes)
    canonical = json.dumps(engine_options, sort_keys=True) if engine_options else ""
    pad = []
    for name, value in sorted(given.pad.items()):
        if not (kind := value.WhichOneof("value")):
            raise InvalidArgumentError(f"`pad` has no value for {name!r}")
        # A NaN equals only itself, and equal options must find the same loaded model.
        pad.append((name, math.nan if math.isnan(value.real) else getattr(value, kind)))
    return PrepareOptions(
        given.threads,
        canonical,
        given.signature,
        hints,
        prefixes,
        given.max_batch or 1,
        state=tuple(sorted(given.state.items())),
        pad=tuple(pad),
    )


def decode_overlay(request: pb.PrepareModelWithConfigRequest, device: DeviceInfo) -> Overlay:
    followed, given = request.model.followed, request.model.options
    chosen = {
        field: value
        for field, value in vars(decode_options(given, request.config)).items()
        if (given.max_batch if field == "max_batch" else value)
    }
    return Overlay(
        None if followed.on_its_device else device,
        tuple(chosen.items()),
        store_option_data(given),
        followed.replica if followed.HasField("replica") else None,
    )


def store_option_data(given: pb.EngineOptions) -> StoredBytes | None:
    if not given.HasField("data"):
        return None
    if given.data.size > limits.OPTION_DATA_BYTES:
        raise past_limit("bytes of tensors in options", given.data.size, limits.OPTION_DATA_BYTES)
    check_pool(pool := Pool(given.data.name, given.data.size))
    return store(b"", [pool], is_model=False)


def _engine_options(given: pb.EngineOptions) -> dict[str, object]:
    try:
        options = json.loads(given.options_json or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the options are not JSON: {error}") from None
    if not isinstance(options, dict):
        raise InvalidArgumentError("the options must map names to values")
    return options
