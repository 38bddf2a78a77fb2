"""Lists an object's methods for its proxy, without running any of its properties."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError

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


def describe(built: Any, batched: Sequence[str]) -> dict[str, Any]:
    names = [name for name in dir(built) if not name.startswith("__")]
    members = {name: inspect.getattr_static(built, name, None) for name in names}
    members = {name: getattr(member, "__func__", member) for name, member in members.items()}
    methods = [name for name, member in members.items() if callable(member) and is_method(member)]
    members["__call__"] = built if inspect.isroutine(built) else getattr(built, "__call__", None)  # noqa: B004
    first_parameters = {}
    for name in batched:
        if not callable(method := built if name == "__call__" else getattr(built, name, None)):
            raise InvalidArgumentError(f"batched names {name!r}, which is no method of the object")
        first_parameters[name] = ""
        with suppress(StopIteration, TypeError, ValueError):
            first_parameters[name] = next(iter(inspect.signature(method).parameters))
    return {
        "methods": [*methods, *special_methods(type(built))],
        "coroutines": [n for n, member in members.items() if inspect.iscoroutinefunction(member)],
        "first_parameters": first_parameters,
    }
