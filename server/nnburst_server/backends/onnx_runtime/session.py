"""Opens sessions, and words the engine's errors."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from nnburst_shared.contract.errors import (
    DeviceUnavailableError,
    Error,
    GeneralFailureError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from nnburst_shared.contract.types import PrepareOptions

from .. import ModelFile, engine_options
from .c_api import EngineError
from .c_session import CSession
from .settings import SESSION_KEYWORDS, SESSION_SETTERS, Settings, session_settings
from .unmapping import copying_mappings
from .weights import with_external_weights

CPU_PROVIDER = "CPUExecutionProvider"
_FORMAT_KEY = "session.load_model_format"
_LEAST_BYTES_FOR_THREADS = 256 << 10
_FATAL_LEVEL = 4
_OUT_OF_MEMORY = ("bad_alloc", "Failed to allocate memory", "out of memory")


def run_error(error: Exception, feeds: Mapping[str, Any]) -> Error:
    shapes = ", ".join(f"{name!r} {getattr(value, 'shape', '')}" for name, value in feeds.items())
    is_invalid = (
        error.is_invalid_argument
        if isinstance(error, EngineError)
        # The module raises the second when it cannot convert an input.
        else type(error) in (InvalidArgument, RuntimeError)
    )
    kind = InvalidArgumentError if is_invalid else GeneralFailureError
    return _engine_error(f"the model failed on {shapes}: {error}", kind)


def _engine_error(message: str, otherwise: type[Error]) -> Error:
    exhausted = any(sign in message for sign in _OUT_OF_MEMORY)
    return (ResourceExhaustedError if exhausted else otherwise)(message)


def create_session(
    file: ModelFile, provider: str, options: PrepareOptions, overrides: dict[str, Any] | None = None
) -> ort.InferenceSession:
    given = engine_options(options) | (overrides or {})
    keywords = {name: given[name] for name in SESSION_KEYWORDS if name in given}
    with _opening(file, options, given) as (path, settings):
        further = map(tuple, given.get("further_providers", ()))
        providers = [(provider, given.get("provider_options", {})), *further]
        if has_policy := "set_provider_selection_policy" in given:
            providers = []
        session = ort.InferenceSession(
            path, settings.engine, providers=providers, enable_fallback=False, **keywords
        )
        for name in given.keys() & SESSION_SETTERS:
            getattr(session, name)(given[name])
    if provider not in session.get_providers() and not has_policy:
        raise DeviceUnavailableError(f"{provider} did not start; the driver's log says why")
    session.retained = settings.retained
    return session


def without_wrapper(session: ort.InferenceSession) -> Any:
    """The private session inside it, if that still takes the same arguments. Else itself.

    The wrapper checks what validation already has. For a run with RunOptions it also raises and
    catches an exception, which costs more than ten small runs.
    """
    (options := ort.RunOptions()).log_severity_level, options.terminate = _FATAL_LEVEL, True
    try:
        session._sess.run(["\0"], {}, options)
    except InvalidArgument:  # For that output's name, so nothing has run.
        return session._sess
    except Exception:
        pass
    return session


def create_c_session(
    file: ModelFile, options: PrepareOptions, overrides: dict[str, Any] | None
) -> CSession:
    with _opening(file, options, engine_options(options) | (overrides or {})) as (path, settings):
        return CSession(path, settings.engine, settings.retained)


@contextmanager
def _opening(
    file: ModelFile, options: PrepareOptions, given: dict[str, Any]
) -> Iterator[tuple[str, Settings]]:
    """Yields the path and the settings for a new session, and words the engine's errors."""
    if options.signature:
        raise InvalidArgumentError(f"{file.label} is ONNX, which has no signatures; leave it out")
    size = math.inf if file.external_files or options.data_path else os.path.getsize(file.path)
    try:
        settings = session_settings(options.threads, size, with_external_weights(file, given))
        # Mapped weights have been copied once the session is open.
        lent = [v for v in settings.retained if getattr(v, "mode", "") != "r"]
        with open(file.path, "rb") as content:
            # The engine would go by the suffix, and takes only paths that are UTF-8.
            is_ort = content.read(8)[4:] == b"ORTM"
            if _FORMAT_KEY not in {*given, *given.get("add_session_config_entry", ())}:
                settings.engine.add_session_config_entry(_FORMAT_KEY, "ORT" if is_ort else "ONNX")
            is_utf8 = file.path.isprintable()
            path = file.path if is_utf8 else f"/proc/self/fd/{content.fileno()}"
            names = () if file.may_map_weights else file.external_files
            mappable = [os.path.join(file.folder, name) for name in names] + [path] * is_ort
            with copying_mappings(mappable):
                yield path, settings._replace(retained=lent)
    except Error:
        raise
    except Exception as error:
        kind = "RuntimeError: " if type(error) is RuntimeError else ""  # Clients raise it too.
        message = f"cannot load {file.label} as an ONNX model: {kind}{error}"
        raise _engine_error(message, InvalidArgumentError) from None


def create_partial_session(model: bytes, options: PrepareOptions) -> ort.InferenceSession:
    """For a part of a model that has already loaded whole."""
    settings = session_settings(options.threads, len(model), engine_options(options)).engine
    # A model may have a hundred of these, and each would start threads of its own.
    if len(model) < _LEAST_BYTES_FOR_THREADS:
        settings.intra_op_num_threads = 1
    return ort.InferenceSession(model, settings, providers=[CPU_PROVIDER])
