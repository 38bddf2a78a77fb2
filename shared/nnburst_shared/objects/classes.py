"""Keeps a class that travels by value, such as a script's, one class in each process.

So `isinstance` and `except` work on what comes back. Such a class is known by its fingerprint.
"""

import pickle
import sys
import weakref
from contextlib import suppress
from typing import Any

import cloudpickle

from .fingerprint import MAIN_NAMES, fingerprint

_by_key: "weakref.WeakValueDictionary[bytes, type]" = weakref.WeakValueDictionary()
_keys: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()
_definitions: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()


def key_of(kind: type) -> bytes:
    if kind not in _keys:
        remember(fingerprint(kind), kind)
    return _keys[kind]


def remember(key: bytes, kind: type) -> None:
    _keys.setdefault(kind, key)
    _by_key[key] = kind


def reduce_class(kind: type) -> tuple[Any, ...]:
    key = key_of(kind)
    if kind not in _definitions:
        _definitions[kind] = b""
        # It came by value, but its globals may have changed since. The other side may know it.
        with suppress(pickle.PicklingError, TypeError):
            _definitions[kind] = cloudpickle.dumps(kind)
    name = kind.__qualname__ if kind.__module__ in MAIN_NAMES else ""
    return find_class, (key, name, _definitions[kind])


def find_class(key: bytes, name_in_main: str, definition: bytes) -> type:
    if not (kind := _by_key.get(key)):
        kind = getattr(sys.modules["__main__"], name_in_main, None) or pickle.loads(definition)
        remember(key, kind)
    return kind
