"""Finds out whether an option object that nobody has watched holds more than it tells.

The engine has no way to list what was added. So a twin gets all that the object does tell, and
their memory is compared. Whatever is added sets a pointer or raises a count, in any layout.
A difference that means nothing can only cause a refusal.
"""

import ctypes
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_SESSION_KEYS = {
    "session": """
        allow_released_opsets_only disable_aot_function_inlining disable_cpu_ep_fallback
        disable_double_qdq_remover disable_prepacking disable_quant_qdq dynamic_block_base
        enable_quant_qdq_cleanup force_spinning_stop graph_optimizations_loop_level
        inter_op.allow_spinning intra_op.allow_spinning intra_op_thread_affinities
        load_model_format model_external_initializers_file_folder_path
        optimized_model_external_initializers_file_name
        optimized_model_external_initializers_min_size_in_bytes qdq_matmulnbits_accuracy_level
        qdqisint8allowed record_ep_graph_assignment_info
        save_external_prepacked_constant_initializers save_model_format set_denormal_as_zero
        strict_shape_type_inference use_device_allocator_for_initializers use_env_allocators
        use_memory_mapped_ort_model use_ort_model_bytes_directly
        use_ort_model_bytes_for_initializers x64quantprecision
    """,
    "optimization": """
        disable_specified_optimizers enable_cast_chain_elimination enable_gelu_approximation
        minimal_build_optimizations
    """,
    "mlas": "enable_gemm_fastmath_arm64_bfloat16 disable_kleidiai use_lut_gemm",
    "ep": "context_embed_mode context_enable context_file_path",
}
# Config entries cannot be listed either, so the documented ones are asked for.
_KEYS = {
    "session_config_entry": [
        f"{group}.{key}" for group, keys in _SESSION_KEYS.items() for key in keys.split()
    ],
    "run_config_entry": [
        "disable_synchronize_execution_providers",
        "gpu_graph_id",
        "memory.enable_memory_arena_shrinkage",
    ],
}

Call = tuple[str, tuple[Any, ...]]
"""A method's name, and its arguments."""


def changed_attributes(given: Any, fresh: Any) -> dict[str, Any]:
    names = (name for name, member in vars(type(fresh)).items() if isinstance(member, property))
    return {n: getattr(given, n) for n in names if getattr(given, n) != getattr(fresh, n)}


def recover_calls(given: Any, kind: type) -> list[Call] | None:
    """The calls that make an equal object of the engine's class `kind`. None if none are known."""
    calls: list[Call] = []
    for entry, keys in _KEYS.items():
        for key in keys if hasattr(kind, f"get_{entry}") else ():
            with suppress(RuntimeError):  # It is not set.
                calls.append((f"add_{entry}", (key, getattr(kind, f"get_{entry}")(given, key))))
    if type(kind).__name__ != "pybind11_type":
        return None
    attributes = changed_attributes(given, kind())
    # The words in which two twins differ are addresses, which count only as null or not.
    objects = given, _twin(kind, attributes, calls), _twin(kind, attributes, calls)
    words = list(zip(*map(_words, objects), strict=False))[:-1]  # The last may be malloc's padding.
    is_equal = all(own == one if one == other else own for own, one, other in words)
    return calls if words and is_equal else None


def _twin(kind: type, attributes: Mapping[str, Any], calls: list[Call]) -> Any:
    twin = kind()
    for name, value in attributes.items():
        setattr(twin, name, value)
    for method, arguments in calls:
        getattr(twin, method)(*arguments)
    return twin


def _words(instance: object) -> list[int]:
    """Those of its C++ object. pybind11 keeps that one's address right after Python's header."""
    address = ctypes.c_void_p.from_address(id(instance) + object.__basicsize__)
    count = ctypes.CDLL(None).malloc_usable_size(address) // ctypes.sizeof(ctypes.c_size_t)
    return list((ctypes.c_size_t * count).from_address(address.value or 0))
