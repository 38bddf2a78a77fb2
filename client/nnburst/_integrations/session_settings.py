"""Turns onnxruntime's SessionOptions and providers into `load`'s keywords."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from nnburst_shared.contract.errors import InvalidArgumentError

from .. import _onnxruntime_watch as watch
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
# Options that were not watched cannot list their entries, so the documented ones are asked for.
_CONFIG_KEYS = [
    f"{group}.{key}"
    for group, keys in {
        "session": """
            allow_released_opsets_only disable_aot_function_inlining disable_cpu_ep_fallback
            disable_double_qdq_remover disable_prepacking disable_quant_qdq dynamic_block_base
            enable_quant_qdq_cleanup force_spinning_stop inter_op.allow_spinning
            intra_op.allow_spinning intra_op_thread_affinities
            model_external_initializers_file_folder_path
            optimized_model_external_initializers_file_name
            optimized_model_external_initializers_min_size_in_bytes qdq_matmulnbits_accuracy_level
            qdqisint8allowed save_model_format set_denormal_as_zero strict_shape_type_inference
            use_device_allocator_for_initializers x64quantprecision
        """,
        "optimization": """
            disable_specified_optimizers enable_cast_chain_elimination enable_gelu_approximation
        """,
        "mlas": "enable_gemm_fastmath_arm64_bfloat16 disable_kleidiai",
        "ep": "context_embed_mode context_enable context_file_path",
    }.items()
    for key in keys.split()
]


class SessionSettings(NamedTuple):
    threads: int | None
    options: dict[str, Any]
    providers: dict[str, dict[str, str]]
    """Those that were added to the SessionOptions."""


def cannot_honour(what: str, instead: str = "leave it out") -> InvalidArgumentError:
    return InvalidArgumentError(
        f"nnburst cannot honour {what}, since the model is in another process; {instead}"
    )


def warn_of_unwatched(options: object) -> None:
    warnings.warn(
        f"this {type(options).__name__} was made before nnburst was imported, or by the engine "
        "itself, so initialisers, libraries and adapters that were added to it cannot be "
        "honoured; import nnburst first, and make a new one",
        stacklevel=2,
    )


def default_session_options() -> Any:
    return import_module("onnxruntime").SessionOptions()


def changed_attributes(given: Any, fresh: Any) -> dict[str, Any]:
    names = (name for name, member in vars(type(fresh)).items() if isinstance(member, property))
    return {n: getattr(given, n) for n in names if getattr(given, n) != getattr(fresh, n)}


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
    settings = SessionSettings(given.intra_op_num_threads or None, options, {})
    if (calls := watch.calls_on(given)) is None:
        calls = _ask_for_entries(given)
    for method, arguments in calls:
        _add(settings, method, *arguments)
    for name, value in options.items():
        if callable(value):
            raise cannot_honour(f"the callback of SessionOptions.{name}")
    return settings


def _ask_for_entries(given: Any) -> list[watch.Call]:
    calls: list[watch.Call] = []
    for key in _CONFIG_KEYS:
        with suppress(RuntimeError):  # It is not set.
            calls.append(("add_session_config_entry", (key, given.get_session_config_entry(key))))
    if given.has_providers():
        raise cannot_honour("providers that were added before nnburst was imported")
    warn_of_unwatched(given)
    return calls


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
