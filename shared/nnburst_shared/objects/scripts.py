"""Gives a script's classes and functions the place in a worker that they have in the script.

Pickle finds them by name in `__main__`, and so does a child that `multiprocessing` starts.
"""

import os
import pickle
import sys
from collections.abc import Callable
from functools import lru_cache
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from .fingerprint import MAIN_NAMES, pickle_main_by_value

_MARK = "__nnburst_globals__"
_stand_in: list[ModuleType] = []
"""In a worker: the module that stands in for the script, and the worker's own."""


def stand_in_for_main() -> None:
    """So the object's own child processes do not run the worker's script again, either."""
    _stand_in.extend((ModuleType("__main__"), sys.modules["__main__"]))
    sys.modules.update(dict.fromkeys(MAIN_NAMES, _stand_in[0]))
    pickle_main_by_value()
    ForkingPickler.reducer_override = _reduce_for_child  # type: ignore[method-assign]


def put_in_main(definition: Any, name: str = "") -> None:
    if _stand_in and (name := name or name_in_main(definition)):
        setattr(_stand_in[0], name, definition)
        if isinstance(definition, FunctionType):
            definition.__globals__.setdefault(_MARK, os.urandom(8))


def name_in_main(definition: Any) -> str:
    name: str = definition.__qualname__
    return name if definition.__module__ in MAIN_NAMES and name.isidentifier() else ""


def make_function(name: str, make: Callable[..., FunctionType], arguments: Any) -> FunctionType:
    put_in_main(function := make(*arguments), name)
    return function


def _reduce_for_child(_: object, value: Any) -> Any:
    """A pool's process may be older than a function, or may not be a fork."""
    if not isinstance(value, FunctionType | type) or value.__module__ not in MAIN_NAMES:
        return NotImplemented
    if isinstance(value, type):
        from .classes import reduce_class  # It imports this module.

        return _in_child, (reduce_class(value, (), is_author=False),)
    mark = value.__globals__.setdefault(_MARK, os.urandom(8))
    pieces: list[bytes] = []
    pickler = cloudpickle.Pickler(SimpleNamespace(write=pieces.append))
    pickler.globals_ref[id(value.__globals__)] = _Globals(mark)
    pickler.dump(value)
    return _in_child, ((_load_function, (mark, b"".join(pieces))),)


def _in_child(reduced: tuple[Callable[..., Any], tuple[Any, ...]]) -> Any:
    ForkingPickler.reducer_override = _reduce_for_child  # type: ignore[method-assign]
    return reduced[0](*reduced[1])


class _Globals:
    def __init__(self, mark: bytes) -> None:
        self._mark = mark

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_in_child, (self._mark,)


@lru_cache(maxsize=64)
def _globals_in_child(mark: bytes) -> dict[str, Any]:
    inherited = (
        getattr(member, "__globals__", {}) for member in vars(sys.modules["__main__"]).values()
    )
    return next((found for found in inherited if found.get(_MARK) == mark), {_MARK: mark})


def _load_function(mark: bytes, pickled: bytes) -> Any:
    """What the child has set stays, as a pool's initializer expects."""
    own = _globals_in_child(mark).copy()
    function = pickle.loads(pickled)
    function.__globals__.update(own)
    return function
