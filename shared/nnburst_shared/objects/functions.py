"""What a function depends on."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from ..system.paths import is_installed

_PLUMBING = {"RESUME", "COPY_FREE_VARS", "RETURN_VALUE"}


def globals_of(function: FunctionType) -> dict[str, Any]:
    known = function.__globals__
    return {name: known[name] for name in _global_names(function.__code__) if name in known}


def closure_of(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents


def is_generated(function: FunctionType) -> bool:
    """Whether a library wrote it, as `dataclass` writes `__init__`."""
    code = function.__code__
    is_compiled_late = code.co_filename == "<string>" and code.co_qualname != function.__qualname__
    return is_compiled_late or is_installed(code.co_filename)


def only_returns_a_variable(function: FunctionType) -> bool:
    """As `lambda: the_object` does."""
    steps = [s.opname for s in dis.get_instructions(function) if s.opname not in _PLUMBING]
    return steps in (["LOAD_GLOBAL"], ["LOAD_DEREF"])


def _global_names(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname.endswith(("_GLOBAL", "_NAME")):
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _global_names(step.argval)
