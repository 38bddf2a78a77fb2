"""A digest of a value that is equal for equal values, in any process.

A pickle is not: it depends on which strings are one object, on the order of sets, and on addresses.
"""

import hashlib
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ..system.paths import is_installed
from .portable import cloudpickle
from .tensors import is_plain_tensor, tensor_bytes

MAIN_NAMES = "__main__", "__mp_main__"
_INCIDENTAL = {"__slotnames__", "__annotations_cache__", "__firstlineno__", "_abc_impl"}
_MODULE_FACTS = {"__file__", "__name__", "__package__", "__path__"}


def fingerprint(value: object, modules: Iterable[str] = (), with_packages: bool = True) -> bytes:
    """It covers the places from which the modules that the value names would be imported."""
    (pickler := _Canonical()).dump(value)
    packages = {name.partition(".")[0] for name in (*modules, *pickler.modules)}
    origins = [_origin(name) for name in sorted(packages.difference(MAIN_NAMES))]
    if not with_packages:
        origins = [origin for origin in origins if origin and not is_installed(str(origin))]
    pickler.hash.update(repr(origins).encode())
    return pickler.hash.digest()


def shallow_fingerprint(value: object) -> bytes:
    """It is the same in another script: it has only the names of classes and of functions."""
    (pickler := _Shallow()).dump(value)
    return pickler.hash.digest()


def members_of(kind: type) -> dict[str, Any]:
    """Without those that Python adds as the class is used, or that tell where it was written."""
    return {name: member for name, member in vars(kind).items() if name not in _INCIDENTAL}


def pickle_main_by_value() -> None:
    """A spawned process has its script as `__mp_main__`, which no other process can import."""
    if module := sys.modules.get("__mp_main__"):
        cloudpickle.register_pickle_by_value(module)


class _Canonical(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.modules: set[str] = set()
        super().__init__(SimpleNamespace(write=self.hash.update), pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            for name in _INCIDENTAL:
                reduced[2][0].pop(name, None)
        return reduced

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            # cloudpickle gives each class that it pickles by value a random name.
            is_random = value in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
            text = "" if is_random or value in MAIN_NAMES else value
            return bytearray(text.encode(errors="surrogatepass"))
        if kind in (set, frozenset) and all(type(item) in (str, bytes, tuple) for item in value):
            return [kind.__name__, *sorted(map(repr, value))]
        if kind is dict and "__name__" in value and value.keys() <= _MODULE_FACTS:
            return [value["__name__"]]
        if is_plain_tensor(value):
            content = hashlib.sha256(tensor_bytes(value).data).digest()
            facts = kind.__name__, value.dtype, value.shape, value.device, value.requires_grad
            return [repr(facts), content]
        if kind is ModuleType:
            self.modules.add(value.__name__)
        elif kind is FunctionType or isinstance(value, type):
            self.modules.add(value.__module__ or "")
        return None


class _Shallow(_Canonical):
    def persistent_id(self, value: Any) -> Any:
        if type(value) is CodeType:
            return [value.co_code, value.co_names, value.co_varnames, value.co_consts]
        if type(value) is FunctionType or isinstance(value, type):
            return [value.__module__, value.__qualname__]
        return super().persistent_id(value)


def _origin(package: str) -> object:
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            return spec.origin or list(spec.submodule_search_locations or ())
    return None
