"""Keeps a class that travels by value, such as a script's, one class in each process.

So `isinstance` and `except` work on what comes back. Such a class is known by its first
fingerprint. Its author sends it as it is at each call. Others only refer to it.
"""

import pickle
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from . import portable, scripts
from .fingerprint import MAIN_NAMES, fingerprint, members_of
from .functions import closure_of, globals_of, is_generated

built_with: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()
"""The classes of a worker's recipe, each with the fingerprint that its author last sent."""

_by_key: "weakref.WeakValueDictionary[bytes, type]" = weakref.WeakValueDictionary()
_keys: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()
_definitions: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()
_received: weakref.WeakSet[type] = weakref.WeakSet()
_fixed: "weakref.WeakKeyDictionary[type, list[object]]" = weakref.WeakKeyDictionary()
"""Classes that have never changed and read no globals, and so need not be sent at each call."""
_updated: weakref.WeakSet[type] = weakref.WeakSet()
_ATOMS = str, bytes, int, float, bool, type(None)


def key_of(kind: type, version: bytes = b"") -> bytes:
    if kind not in _keys:
        _remember(version or fingerprint(kind), kind)
        if all(_is_fixed(kind, *member) for member in _members(kind)):
            _fixed[kind] = _marks(kind)
    elif kind in _fixed and _fixed[kind] != _marks(kind):
        del _fixed[kind]
    return _keys[kind]


def version_of(kind: type) -> bytes:
    """Equal in all processes that have the same definition."""
    key = key_of(kind)
    return key if kind in _fixed or kind in _received else fingerprint(kind)


def adopt(key: bytes, kind: type) -> None:
    """For a class that another process has written."""
    _remember(key, kind)
    _received.add(kind)
    scripts.put_in_main(kind)


def reduce_class(kind: type, by_value: tuple[Any, ...], is_author: bool) -> tuple[Any, ...]:
    key = key_of(kind)
    if is_author and kind not in _received and kind not in _fixed:
        # In the call's own pickle, where it shares its globals with the other code there.
        make, arguments, state, _, _, fill = by_value
        update = key, fingerprint(kind), fill, state
        return _find_or_make, (key, make, arguments), update, None, None, _update
    if kind not in _definitions:
        _definitions[kind] = b""
        # It came by value, but its globals may have changed since. The other side may know it.
        with suppress(pickle.PicklingError, TypeError):
            _definitions[kind] = portable.dumps(kind)
    name = kind.__qualname__ if kind.__module__ in MAIN_NAMES and not is_author else ""
    return find_class, (key, name, _definitions[kind])


def find_class(key: bytes, name_in_main: str, definition: bytes) -> type:
    if kind := _by_key.get(key):
        if kind in _updated and definition:  # Another author has changed its class attributes.
            _updated.discard(kind)
            for name, member in members_of(pickle.loads(definition)).items():
                if type(member) in _ATOMS and vars(kind).get(name) != member:
                    setattr(kind, name, member)
        return kind
    if kind := getattr(sys.modules["__main__"], name_in_main, None):
        _remember(key, kind)
    else:
        adopt(key, kind := pickle.loads(definition))
    return kind  # type: ignore[no-any-return]


def _remember(key: bytes, kind: type) -> None:
    _keys.setdefault(kind, key)
    _by_key[key] = kind


def _find_or_make(key: bytes, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    return _by_key.get(key) or make(*arguments)


def _update(kind: type, update: tuple[bytes, bytes, Callable[..., None], object]) -> None:
    key, version, fill, state = update
    # The object's own classes keep what it has stored in their globals, until the caller's change.
    if built_with.get(kind) != version:
        fill(kind, state)
        adopt(key, kind)
        if version != key:
            _updated.add(kind)
        if kind in built_with:
            built_with[kind] = version


def _members(kind: type) -> list[tuple[str, Any]]:
    bases = (base for base in kind.__mro__ if base.__module__ not in sys.stdlib_module_names)
    return [item for base in bases for item in members_of(base).items()]


def _marks(kind: type) -> list[object]:
    """They change when a member is replaced. They do not keep the class alive."""
    return [value if type(value) in _ATOMS else id(value) for _, value in _members(kind)]


def _is_fixed(kind: type, name: str, member: Any) -> bool:
    """Whether a member of a class can change only by being replaced."""
    wrapped = (getattr(member, part, None) for part in ("__func__", "fget", "fset", "func"))
    functions = [part for part in (member, *wrapped) if isinstance(part, FunctionType)]
    if not functions:
        is_machinery = name.endswith("_") or name in ("_fields", "_field_defaults", "_abc_impl")
        is_slot = type(member).__module__ in ("builtins", "_collections", "collections")
        is_value = type(member) in (*_ATOMS, kind)
        return is_machinery or is_value or (is_slot and hasattr(member, "__get__"))
    return all(
        isinstance(used, ModuleType) or used is kind
        for function in functions
        if not is_generated(function)
        for used in (*globals_of(function).values(), *closure_of(function))
    )
