"""Turns onnxruntime's SessionOptions and providers into `load`'s keywords."""

import os
import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError

from .. import _onnxruntime_watch as watch
from .._onnxruntime_watch.unwatched import Call, changed_attributes
from .ort_values import array_of

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

CPU = "CPUExecutionProvider"
# The driver's thread budget takes the place of the engine's global pool.
_OF_THREADS = "intra_op_num_threads", "use_per_session_threads"
_ADDING_A_PAIR = (
    "add_free_dimension_override_by_denotation",
    "add_free_dimension_override_by_name",
    "add_session_config_entry",
)
_AFFINITIES = "session.intra_op_thread_affinities"
_CORES = re.compile(r"[1-9][-,\d]*")


class SessionSettings(NamedTuple):
    threads: int | None
    options: dict[str, Any]
    providers: dict[str, dict[str, str]]
    """Those that were added to the SessionOptions."""


def cannot_honour(what: str, instead: str = "leave it out") -> InvalidArgumentError:
    return InvalidArgumentError(
        f"nnburst cannot honour {what}, since the model is in another process; {instead}"
    )


def calls_on(options: object) -> list[Call]:
    if (calls := watch.calls_on(options)) is None:
        raise cannot_honour(
            "the initialisers, overrides, config entries, libraries, providers or adapters that "
            f"this {type(options).__name__} got before nnburst was imported",
            "import nnburst first",
        )
    return calls


def default_session_options() -> Any:
    return import_module("onnxruntime").SessionOptions()


def read_session_options(given: Any) -> SessionSettings:
    """Reads all that differs from a fresh SessionOptions."""
    if given is None:
        return SessionSettings(None, {}, {})
    if not hasattr(given, "get_session_config_entry"):
        raise InvalidArgumentError(
            f"sess_options must be onnxruntime's SessionOptions, not {type(given).__name__}"
        )
    options = changed_attributes(given, default_session_options())
    options = {name: value for name, value in options.items() if name not in _OF_THREADS}
    if given.enable_profiling:
        options["profile_file_prefix"] = given.profile_file_prefix
    threads = given.intra_op_num_threads
    settings = SessionSettings(min(threads, limits.THREADS) if threads > 0 else None, options, {})
    for method, arguments in calls_on(given):
        _add(settings, method, *arguments)
    if threads > 1 and _AFFINITIES in options:
        cores = [part for part in options[_AFFINITIES].split(";") if part]
        if len(cores) != threads - 1 or not all(map(_CORES.fullmatch, cores)):
            # The driver would fit them to its own number of threads, and so hide the mistake.
            options["intra_op_num_threads"] = threads
    for name, value in options.items():
        if callable(value):
            raise cannot_honour(f"the callback of SessionOptions.{name}")
    return settings


def _add(settings: SessionSettings, method: str, *arguments: Any) -> None:
    _, options, providers = settings
    match method, arguments:
        case "add_session_config_entry", (key, value) if "." in key:
            options[key] = value
        case _, (key, value) if method in _ADDING_A_PAIR:
            options.setdefault(method, {})[key] = value
        case "add_initializer", (name, value):
            options.setdefault(method, {})[name] = array_of(value)
        case "add_external_initializers", (names, values):
            options.setdefault(method, {}).update(zip(names, map(array_of, values), strict=True))
        case "add_external_initializers_from_files_in_memory", (names, files, lengths):
            for name, file, length in zip(names, files, lengths, strict=True):
                options.setdefault(method, {})[name] = bytes(memoryview(file).cast("B")[:length])
        case "register_custom_ops_library", (path,):
            options.setdefault(method, []).append(os.path.abspath(path) if os.sep in path else path)
        case "add_provider", (name, given):
            providers[name] = dict(given)
        case "add_provider_for_devices", (devices, given):
            providers.update((device.ep_name, dict(given)) for device in devices)
        case _, () if method.startswith("clear_"):
            options.pop(method.replace("clear_", "set_"), None)
        case _, (value, *_) if method.startswith("set_"):
            options[method] = value
        case _:
            raise cannot_honour(f"SessionOptions.{method}")


def list_providers(
    providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> dict[str, dict[str, str]]:
    """Returns each provider with its options, in order."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if provider_options and len(provider_options) != len(listed):
        raise InvalidArgumentError("provider_options needs one dict for each of providers")
    found: dict[str, dict[str, str]] = {}
    for entry, beside in zip(listed, provider_options or [{}] * len(listed), strict=True):
        name, options = (entry, beside) if isinstance(entry, str) else entry
        found.setdefault(name, {str(key): str(value) for key, value in options.items()})
    return found
