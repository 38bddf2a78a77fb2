"""Gives a script's classes and functions the place in a worker that they have in the script.

So pickle finds them by name in `__main__`.
"""

import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from .fingerprint import MAIN_NAMES, pickle_main_by_value

MARK = "__nnburst_globals__"
_stand_in: list[ModuleType] = []
"""In a worker: the module that stands in for the script, and the worker's own."""


def stand_in_for_main() -> None:
    """So the object's own child processes do not run the worker's script again, either."""
    _stand_in.extend((ModuleType("__main__"), sys.modules["__main__"]))
    sys.modules.update(dict.fromkeys(MAIN_NAMES, _stand_in[0]))
    pickle_main_by_value()


def put_in_main(definition: Any, name: str = "") -> None:
    if _stand_in and (name := name or name_in_main(definition)):
        setattr(_stand_in[0], name, definition)
        if isinstance(definition, FunctionType):
            mark_globals(definition)


def name_in_main(definition: Any) -> str:
    name: str = definition.__qualname__
    return name if definition.__module__ in MAIN_NAMES and name.isidentifier() else ""


def make_function(name: str, make: Callable[..., FunctionType], arguments: Any) -> FunctionType:
    put_in_main(function := make(*arguments), name)
    return function


def mark_globals(function: FunctionType) -> bytes:
    """A child knows by this mark which functions share their globals."""
    mark: bytes = function.__globals__.setdefault(MARK, os.urandom(8))
    return mark
