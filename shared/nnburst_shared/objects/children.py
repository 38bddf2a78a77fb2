"""Lets `multiprocessing` take a script's functions and classes from a worker to its children."""

import pickle
import sys
from collections.abc import Callable
from functools import lru_cache
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, SimpleNamespace
from typing import Any

from .classes import reduce_class
from .fingerprint import MAIN_NAMES
from .portable import PortablePickler
from .scripts import MARK, mark_globals


def send_scripts_by_value() -> None:
    ForkingPickler.reducer_override = _reduce_for_child  # type: ignore[method-assign]


def _reduce_for_child(_: object, value: Any) -> Any:
    """A pool's process may be older than a function, or may not be a fork."""
    if not isinstance(value, FunctionType | type) or value.__module__ not in MAIN_NAMES:
        return NotImplemented
    if isinstance(value, type):
        return _in_child, (reduce_class(value, (), is_author=False),)
    mark = mark_globals(value)
    pieces: list[bytes] = []
    pickler = PortablePickler(SimpleNamespace(write=pieces.append))
    pickler.globals_ref[id(value.__globals__)] = _Globals(mark)
    pickler.dump(value)
    return _in_child, ((_load_function, (mark, b"".join(pieces))),)


def _in_child(reduced: tuple[Callable[..., Any], tuple[Any, ...]]) -> Any:
    send_scripts_by_value()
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
    return next((found for found in inherited if found.get(MARK) == mark), {MARK: mark})


def _load_function(mark: bytes, pickled: bytes) -> Any:
    """What the child has set stays, as a pool's initializer expects."""
    own = _globals_in_child(mark).copy()
    function = pickle.loads(pickled)
    function.__globals__.update(own)
    return function
