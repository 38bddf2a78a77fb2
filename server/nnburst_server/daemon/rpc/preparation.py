"""Reads what a preparation's messages ask for."""

import json
import os
from typing import NamedTuple

from nnburst_shared.contract import limits, wire
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import ExecutionPreference, Pool, PrepareOptions, Priority
from nnburst_shared.contract.validation import check_hints
from nnburst_shared.graph import wire as graph_wire
from nnburst_shared.proto import hal_pb2 as pb

from ..catalogue.models import Catalogue
from ..catalogue.sources import Source, Upload


class Ranking(NamedTuple):
    """What differs between prepared models that share one loaded model."""

    preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER
    priority: Priority = Priority.MEDIUM


def decode_source(model: pb.Model, models: Catalogue) -> tuple[Source, bytes]:
    file = model.file
    match "graph" if model.HasField("graph") else file.WhichOneof("source"):
        case "served_name" if model.digest and not file.served_name:
            return models.find_loaded(model.digest), model.digest
        case "served_name":
            source, digest = models.find_served(file.served_name)
            return source, model.digest or digest
        case "graph":
            pools = [Pool(pool.name, pool.size) for pool in model.graph.pools]
            for pool in model.graph.pools:
                pool.ClearField("name")  # Or equal graphs would differ.
            source = Upload(graph_wire.pack(model.graph), pools)
        case "content":
            source = Upload(b"", [Pool(file.content.name, file.content.size)])
        case "path" if os.path.isabs(file.path):
            source = Source(os.fsdecode(file.path))
        case _:
            raise InvalidArgumentError("a model needs a graph, an absolute path, content or a name")
    # A digest that the client names is checked only if the model has to be loaded.
    return source, model.digest or source.identify().digest


def decode_ranking(config: pb.PrepareModelConfig) -> Ranking:
    preference, priority = Ranking()
    try:
        return Ranking(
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
    try:
        engine_options = json.loads(given.options_json or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the options are not JSON: {error}") from None
    if not isinstance(engine_options, dict):
        raise InvalidArgumentError("the options must map names to values")
    hints = wire.decode_hints(config.compilation_hints)
    prefixes = wire.decode_prefixes(config.extension_name_to_prefix)
    check_hints(hints, prefixes)
    canonical = json.dumps(engine_options, sort_keys=True) if engine_options else ""
    return PrepareOptions(
        given.threads, canonical, given.signature, hints, prefixes, given.max_batch or 1
    )
