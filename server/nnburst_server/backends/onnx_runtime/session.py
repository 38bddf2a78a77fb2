"""Turns a file and options into an InferenceSession, and reads its interface."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from nnburst_shared.contract.elements import dtype_named
from nnburst_shared.contract.errors import (
    DeviceUnavailableError,
    Error,
    GeneralFailureError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from nnburst_shared.contract.types import UNKNOWN, Interface, PrepareOptions, TensorSpec

from ...onnx_outline import Outline
from .. import ModelFile
from .c_api import EngineError
from .c_session import CSession

CPU_PROVIDER = "CPUExecutionProvider"
_ENUMS = {
    "execution_mode": ort.ExecutionMode,
    "execution_order": ort.ExecutionOrder,
    "graph_optimization_level": ort.GraphOptimizationLevel,
}
_NUMPY_NAMES = {"float": "float32", "double": "float64", "float8e8m0": "float8_e8m0fnu"}
_METADATA = (
    "custom_metadata_map",
    "description",
    "domain",
    "graph_description",
    "graph_name",
    "producer_name",
    "version",
)
_FORMAT_KEY = "session.load_model_format"
_SMALL_MODEL_BYTES = 4 << 20
_LEAST_BYTES_FOR_THREADS = 256 << 10
_OUT_OF_MEMORY = ("bad_alloc", "Failed to allocate memory", "out of memory")


def run_error(error: Exception, feeds: Mapping[str, Any]) -> Error:
    shapes = ", ".join(f"{name!r} {getattr(value, 'shape', '')}" for name, value in feeds.items())
    is_invalid = (
        error.is_invalid_argument
        if isinstance(error, EngineError)
        else type(error) is InvalidArgument
    )
    kind = InvalidArgumentError if is_invalid else GeneralFailureError
    return _engine_error(f"the model failed on {shapes}: {error}", kind)


def _engine_error(message: str, otherwise: type[Error]) -> Error:
    exhausted = any(sign in message for sign in _OUT_OF_MEMORY)
    return (ResourceExhaustedError if exhausted else otherwise)(message)


def create_session(
    file: ModelFile, provider: str, options: PrepareOptions, overrides: dict[str, Any] | None = None
) -> ort.InferenceSession:
    providers = [(provider, json.loads(options.options_json or "{}").get("provider_options", {}))]
    with _opening(file, options, overrides) as (path, settings):
        session = ort.InferenceSession(path, settings, providers=providers, enable_fallback=False)
    if provider not in session.get_providers():
        raise DeviceUnavailableError(f"{provider} did not start; the driver's log says why")
    return session


def create_c_session(
    file: ModelFile, options: PrepareOptions, overrides: dict[str, Any] | None
) -> CSession:
    with _opening(file, options, overrides) as (path, settings):
        return CSession(path, settings)


@contextmanager
def _opening(
    file: ModelFile, options: PrepareOptions, overrides: dict[str, Any] | None
) -> Iterator[tuple[str, ort.SessionOptions]]:
    """Yields the path and the settings for a new session, and words the engine's errors."""
    if options.signature:
        raise InvalidArgumentError(f"{file.label} is ONNX, which has no signatures; leave it out")
    given = json.loads(options.options_json or "{}")
    given.pop("provider_options", None)
    size = math.inf if file.external_files else os.path.getsize(file.path)
    settings = _session_options(options.threads, _defaults(size) | given | (overrides or {}))
    try:
        # Left to itself the engine maps these files, and its answers change when they do.
        weights = {
            name: np.memmap(path, np.uint8, "r")
            for name in file.external_files
            if os.path.getsize(path := os.path.join(os.path.dirname(file.path), name))
        }
        if weights:
            settings.add_external_initializers_from_files_in_memory(
                list(weights), list(weights.values()), [array.size for array in weights.values()]
            )
        with open(file.path, "rb") as content:
            # The engine would go by the suffix, and takes only paths that are UTF-8.
            is_ort = content.read(8)[4:] == b"ORTM"
            settings.add_session_config_entry(_FORMAT_KEY, "ORT" if is_ort else "ONNX")
            is_utf8 = file.path.isprintable()
            yield file.path if is_utf8 else f"/proc/self/fd/{content.fileno()}", settings
    except Exception as error:
        message = f"cannot load {file.label} as an ONNX model: {error}"
        raise _engine_error(message, InvalidArgumentError) from None


def create_partial_session(model: bytes, options: PrepareOptions) -> ort.InferenceSession:
    """For a part of a model that has already loaded whole."""
    given = json.loads(options.options_json or "{}")
    given.pop("provider_options", None)
    settings = _session_options(options.threads, _defaults(len(model)) | given)
    # A model may have a hundred of these, and each would start threads of its own.
    if len(model) < _LEAST_BYTES_FOR_THREADS:
        settings.intra_op_num_threads = 1
    return ort.InferenceSession(model, settings, providers=[CPU_PROVIDER])


def read_interface(
    session: ort.InferenceSession | CSession, outline: Outline, file: ModelFile
) -> Interface:
    inputs, optional = session.get_inputs(), session.get_overridable_initializers()
    outputs = session.get_outputs()

    def spec(value: ort.NodeArg, is_optional: bool = False) -> TensorSpec:
        shape = tuple(extent if isinstance(extent, int) else UNKNOWN for extent in value.shape)
        return TensorSpec(
            value.name,
            _dtype(value, file),
            shape if shape or value.name in outline.values_with_rank else None,
            tuple(extent if isinstance(extent, str) else "" for extent in value.shape),
            is_optional,
        )

    metadata = {}
    for name in _METADATA:
        with suppress(UnicodeDecodeError):  # The model runs all the same.
            metadata[name] = getattr(session.get_modelmeta(), name)
    return Interface(
        (*map(spec, inputs), *(spec(value, True) for value in optional)),
        tuple(map(spec, outputs)),
        metadata_json=json.dumps(metadata),
    )


def _dtype(value: ort.NodeArg, file: ModelFile) -> np.dtype[Any]:
    if not value.type.startswith("tensor("):
        raise InvalidArgumentError(
            f"{value.name!r} of {file.label} is a {value.type}, and only tensors can be passed; "
            "export the model with tensor inputs and outputs (skl2onnx: zipmap=False)"
        )
    name = value.type.removeprefix("tensor(").removesuffix(")")
    return dtype_named(_NUMPY_NAMES.get(name, name.replace("float8e", "float8_e")))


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


def _session_options(threads: int, given: dict[str, Any]) -> ort.SessionOptions:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    for name, value in given.items():
        try:
            if "." in name:
                settings.add_session_config_entry(
                    name, str(int(value) if isinstance(value, bool) else value)
                )
            elif enum := _ENUMS.get(name):
                setattr(settings, name, getattr(enum, value) if type(value) is str else enum(value))
            else:
                setattr(settings, name, value)
        except (AttributeError, TypeError, ValueError):
            raise InvalidArgumentError(
                f"ONNX Runtime cannot take the option {name!r} = {value!r}; options are the "
                "attributes of SessionOptions, its dotted config keys, and 'provider_options'"
            ) from None
    return settings
