"""Reads onnxruntime's option objects. The engine is imported only if the caller has done so."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
CPU = "CPUExecutionProvider"

_ATTRIBUTES = """
    enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse execution_mode execution_order
    graph_optimization_level inter_op_num_threads log_severity_level log_verbosity_level logid
    optimized_model_filepath use_deterministic_compute
""".split()  # noqa: SIM905
# SessionOptions cannot list its entries, so each key that the engine documents is asked for.
_CONFIG_KEYS = [
    f"{group}.{key}"
    for group, keys in {
        "session": """
            allow_released_opsets_only disable_aot_function_inlining disable_cpu_ep_fallback
            disable_double_qdq_remover disable_prepacking disable_quant_qdq dynamic_block_base
            enable_quant_qdq_cleanup force_spinning_stop inter_op.allow_spinning
            intra_op.allow_spinning intra_op_thread_affinities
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
_REFUSED_CONFIG_KEYS = (
    "session.model_external_initializers_file_folder_path",
    "session.use_env_allocators",
)


def _cannot_honour(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"nnburst cannot honour {what}, since the model is in another process; leave it out"
    )


def default_session_options() -> Any:
    return import_module("onnxruntime").SessionOptions()


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Refuses the keywords that cannot be honoured. Like the engine, it ignores unknown ones."""
    for name in "disabled_optimizers", "read_config_from_model":
        if keywords.get(name):
            raise _cannot_honour(name)


def check_run_options(options: Any) -> None:
    for name in "terminate", "enable_profiling":
        if getattr(options, name, False):
            raise _cannot_honour(f"RunOptions.{name}")


def engine_options(given: Any) -> tuple[int | None, dict[str, Any]]:
    """`load`'s threads and options, for all that differs from a fresh SessionOptions."""
    if given is None:
        return None, {}
    if not hasattr(given, "get_session_config_entry"):
        raise InvalidArgumentError(
            f"sess_options must be onnxruntime's SessionOptions, not {type(given).__name__}"
        )
    if given.enable_profiling:
        raise _cannot_honour("SessionOptions.enable_profiling")
    if getattr(given, "has_providers", bool)():
        raise _cannot_honour("providers that were added to SessionOptions")
    fresh = default_session_options()
    options = {n: getattr(given, n) for n in _ATTRIBUTES if getattr(given, n) != getattr(fresh, n)}
    for key in *_CONFIG_KEYS, *_REFUSED_CONFIG_KEYS:
        with suppress(RuntimeError):  # It is not set.
            options[key] = given.get_session_config_entry(key)
        if key in _REFUSED_CONFIG_KEYS and options.get(key, "0") != "0":
            raise _cannot_honour(key)
    return given.intra_op_num_threads or None, options


def list_providers(
    providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> dict[str, dict[str, str]]:
    """Returns each provider with its options, in order. The CPU is always among them."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if provider_options and len(provider_options) != len(listed):
        raise InvalidArgumentError("provider_options needs one dict for each of providers")
    found: dict[str, dict[str, str]] = {}
    for entry, beside in zip(listed, provider_options or [{}] * len(listed), strict=True):
        name, options = (entry, beside) if isinstance(entry, str) else entry
        found.setdefault(name, {str(key): str(value) for key, value in options.items()})
    found.setdefault(CPU, {})
    return found
