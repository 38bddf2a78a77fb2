"""Decides whether a model runs through the C API, and which sessions it may have there."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import PrepareOptions

from ...onnx_outline import Outline
from ...system.memory_file import MemoryFile
from .. import Environment, ModelFile, engine_options
from . import c_api
from .c_session import PLAIN_TYPES, CSession
from .denormals import DENORMALS_OPTION
from .session import create_c_session
from .sessions import Sessions
from .settings import PROVIDER_OPTIONS, SESSION_KEYWORDS, SESSION_SETTERS

_SMALL_MODEL_BYTES = 8 << 20
# Each session has its own generator, so a second one would repeat the first one's numbers.
_RANDOM_OPERATORS = re.compile(rb"Random|Bernoulli|Multinomial|Dropout")
_OPTIONS_FOR_ONE_SESSION = re.compile("file|path|profil|custom_ops")
_OPTIONS_OF_THE_MODULE = (
    *PROVIDER_OPTIONS,
    *SESSION_KEYWORDS,
    *SESSION_SETTERS,
    DENORMALS_OPTION,
    "enable_profiling",
    "session.record_ep_graph_assignment_info",
)
_OPTIONS_OF_THREADS = re.compile("intra_op_num_threads|execution_mode|affinit|per_session_threads")


def open_sessions(
    file: ModelFile,
    outline: Outline,
    options: PrepareOptions,
    overrides: dict[str, Any] | None,
    environment: Environment,
) -> Sessions | None:
    """For the CPU provider. None if the model needs the engine's Python module."""
    given = engine_options(options)
    given |= given.pop("add_session_config_entry", {})
    needs_module = "set_provider_selection_policy" in given or any(
        map(given.get, _OPTIONS_OF_THE_MODULE)
    )
    if not c_api.is_usable() or needs_module or outline.element_types - PLAIN_TYPES.keys():
        return None
    size, names = os.path.getsize(file.path), " ".join(given)
    sets_threads = bool(_OPTIONS_OF_THREADS.search(names))
    most_threads = 0 if sets_threads else environment.most_threads
    has_weights = file.external_files or options.data_path
    is_single = sets_threads or has_weights or _OPTIONS_FOR_ONE_SESSION.search(names)
    can_change = not is_single and (most_threads or options.threads == 1)
    # Kept, since the file may have changed by the time that another session is needed.
    content = Path(file.path).read_bytes() if can_change and size <= _SMALL_MODEL_BYTES else b""
    can_copy = bool(content) and not _RANDOM_OPERATORS.search(content)

    def open_another(threads: int) -> CSession:
        copy, threaded = MemoryFile(content), replace(options, threads=threads)
        return create_c_session(ModelFile(copy.path, file.label), threaded, overrides)

    # Beside many other models, a small one starts without threads, which it may never need.
    threads = 1 if can_copy and options.threads == 1 else most_threads or options.threads
    try:
        first = create_c_session(file, replace(options, threads=threads), overrides)
    except InvalidArgumentError:
        if given:  # The module refuses a bad option with another class of error. Let it.
            return None
        raise
    if not first.is_plain:  # The engine's own format has no outline.
        return None
    if sets_threads:
        is_serial = (
            given.get("intra_op_num_threads", threads) == 1 and "execution_mode" not in given
        )
        threads = 1 if is_serial else max(2, threads)
    executors = environment.cpu.threads
    return Sessions(
        first, threads, most_threads, executors, open_another if can_copy else None, size
    )
