"""Lists an object's methods for its proxy, without running any of its properties."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..contract.errors import InvalidArgumentError
from .surroundings import Surroundings

_VAR_POSITIONAL, _VAR_KEYWORD = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_SPECIAL_METHODS = tuple(
    f"__{name}__"
    for name in (
        *("call", "len", "contains", "getitem", "setitem", "delitem", "reversed", "iter", "next"),
        *("aiter", "anext", "await", "enter", "exit", "aenter", "aexit"),
        *("bool", "int", "float", "index", "str", "repr", "format", "fspath"),
        *("hash", "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"),
        *(f"{side}{name}" for name in _OPERATORS for side in ("", "r", "i")),
    )
)


def _find_special_methods(kind: type) -> tuple[str, ...]:
    members = {name: m for base in kind.__mro__[-2::-1] for name, m in vars(base).items()}
    return tuple(name for name in _SPECIAL_METHODS if members.get(name) is not None)


special_methods: Callable[[type], tuple[str, ...]] = functools.lru_cache(4096)(
    _find_special_methods
)


def is_method(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def describe(built: Any, settings: Surroundings) -> dict[str, Any]:
    names = [name for name in dir(built) if not name.startswith("__")]
    members = {name: inspect.getattr_static(built, name, None) for name in names}
    members = {name: getattr(member, "__func__", member) for name, member in members.items()}
    methods = [name for name, member in members.items() if callable(member) and is_method(member)]
    members["__call__"] = built if inspect.isroutine(built) else getattr(built, "__call__", None)  # noqa: B004
    return {
        "methods": [*methods, *special_methods(type(built))],
        "coroutines": [n for n, member in members.items() if inspect.iscoroutinefunction(member)],
        "batched": _describe_batched(built, settings),
    }


def _describe_batched(built: Any, settings: Surroundings) -> dict[str, tuple[list[str], list[str]]]:
    """For each method, the names of its positional parameters, and of those that have rows."""
    module: Any = getattr(sys.modules.get("torch.nn"), "Module", None)
    calls_forward = module and isinstance(built, module) and type(built).__call__ is module.__call__
    found = {}
    for name in settings.batched:
        if calls_forward and name == "__call__":
            method = built.forward
        elif not callable(method := built if name == "__call__" else getattr(built, name, None)):
            raise InvalidArgumentError(f"batched names {name!r}, which is no method of the object")
        found[name] = _find_rows(method, name, list(settings.rows.get(name, ())))
    if calls_forward and (either := found.get("forward") or found.get("__call__")):
        return {"forward": either, "__call__": either} | found
    return found


def _find_rows(method: Any, name: str, rows: list[str]) -> tuple[list[str], list[str]]:
    """A position without a name is known by its number."""
    try:
        kinds = {p.name: p.kind for p in inspect.signature(method).parameters.values()}
    except (TypeError, ValueError):
        return [], rows or ["0"]
    named = [n for n, kind in kinds.items() if kind not in (_VAR_POSITIONAL, _VAR_KEYWORD)]
    if _VAR_KEYWORD not in kinds.values() and (unknown := set(rows) - set(named)):
        raise InvalidArgumentError(
            f"batched names {min(unknown)!r}, which is no parameter of {name}; "
            f"it has {', '.join(map(repr, named)) or 'none'}"
        )
    first = next(iter(kinds), "")
    positional = [n for n in named if kinds[n] != inspect.Parameter.KEYWORD_ONLY]
    return positional, rows or [first if first in named else "0"]
