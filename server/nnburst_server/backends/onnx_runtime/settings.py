"""Turns `options` into SessionOptions, and a request's hints into RunOptions."""

import json
from typing import Any, NamedTuple

import onnxruntime as ort

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.options import RUN_OPTIONS_EXTENSION
from nnburst_shared.contract.types import ExecutionConfig

from .values import to_value

SESSION_KEYWORDS = "disabled_optimizers", "read_config_from_model"
"""The options that are keywords of InferenceSession."""
PROVIDER_OPTIONS = "provider_options", "further_providers"
SEED = "set_seed"
SESSION_SETTERS = "set_ep_dynamic_options", "set_tuning_results"
"""The options that are methods of InferenceSession."""
_ENUMS = {
    "execution_mode": ort.ExecutionMode,
    "execution_order": ort.ExecutionOrder,
    "graph_optimization_level": ort.GraphOptimizationLevel,
    "set_provider_selection_policy": ort.OrtExecutionProviderDevicePolicy,
}
_AFFINITIES = "session.intra_op_thread_affinities"
_SMALL_MODEL_BYTES = 4 << 20
_FATAL_LEVEL = 4


class Settings(NamedTuple):
    engine: ort.SessionOptions
    retained: list[ort.OrtValue]
    """The engine reads these for as long as its session lives."""


def session_settings(threads: int, model_bytes: float, given: dict[str, Any]) -> Settings:
    settings = Settings(ort.SessionOptions(), [])
    if given.get(_AFFINITIES) and "intra_op_num_threads" not in given:
        # The engine wants one for each thread but the caller's, and the budget may allow fewer.
        cores = [part for part in str(given[_AFFINITIES]).split(";") if part][: threads - 1]
        threads, given = len(cores) + 1, given | {_AFFINITIES: ";".join(cores)}
        if not cores:
            del given[_AFFINITIES]
    settings.engine.intra_op_num_threads = threads
    for name, value in (_defaults(model_bytes) | given).items():
        if name in (*SESSION_KEYWORDS, *PROVIDER_OPTIONS, *SESSION_SETTERS, SEED):
            continue
        try:
            _apply(settings, name, value)
        except Exception as error:
            raise InvalidArgumentError(
                f"ONNX Runtime cannot take the option {name!r} = {value!r:.200} ({error!s:.500}); "
                "options are the attributes and methods of SessionOptions, its dotted config "
                "keys, and 'provider_options'"
            ) from None
    return settings


def _apply(settings: Settings, name: str, value: Any) -> None:
    engine = settings.engine
    if enum := _ENUMS.get(name):
        value = getattr(enum, value) if type(value) is str else enum(value)
    match name:
        case (
            "add_free_dimension_override_by_denotation"
            | "add_free_dimension_override_by_name"
            | "add_session_config_entry"
        ):
            for pair in value.items():
                getattr(engine, name)(*pair)
        case "add_initializer":
            for key, array in value.items():
                settings.retained.append(to_value(array))
                engine.add_initializer(key, settings.retained[-1])
        case "add_external_initializers":
            settings.retained.extend(values := list(map(to_value, value.values())))
            engine.add_external_initializers(list(value), values)
        case "add_external_initializers_from_files_in_memory":
            settings.retained.extend(files := list(value.values()))
            getattr(engine, name)(list(value), files, [file.nbytes for file in files])
        case "register_custom_ops_library":
            for library in value:
                engine.register_custom_ops_library(library["path"])
        case "set_load_cancellation_flag" | "set_provider_selection_policy":
            getattr(engine, name)(value)
        case _ if "." in name:
            engine.add_session_config_entry(name, str(int(value) if type(value) is bool else value))
        case _:
            setattr(engine, name, value)


def _defaults(model_bytes: float) -> dict[str, Any]:
    return {
        "log_severity_level": 3,
        # The engine keeps a pattern for every input shape that it sees, without bound.
        "enable_mem_pattern": False,
        # A small model's operators are so short that concurrent runs queue for the arena's lock.
        "enable_cpu_mem_arena": model_bytes > _SMALL_MODEL_BYTES,
        # Its threads would spin between runs, on the cores that the clients need.
        "session.force_spinning_stop": True,
    }


def run_settings(config: ExecutionConfig) -> tuple[ort.RunOptions, dict[str, str]]:
    """A request's RunOptions, and the config entries that are in them."""
    options = ort.RunOptions()
    options.log_severity_level = _FATAL_LEVEL  # The caller gets the error; the log need not.
    prefix = dict(config.extension_name_to_prefix).get(RUN_OPTIONS_EXTENSION)
    if prefix is None or not (hint := dict(config.hints).get(prefix << 16)):
        return options, {}
    try:
        given = json.loads(hint)
        for name, value in given.get("attributes", {}).items():
            setattr(options, name, value)
        for key, value in (entries := given.get("entries", {})).items():
            options.add_run_config_entry(key, value)
    except Exception as error:
        raise InvalidArgumentError(f"ONNX Runtime cannot take the run options: {error}") from None
    return options, entries
