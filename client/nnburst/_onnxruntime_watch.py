"""Records what is added to onnxruntime's option objects, which cannot be asked for it later.

`import nnburst` starts this, since options are often filled before anything of nnburst's is used.
It imports no engine, and the objects behave as before.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_ENGINE = "onnxruntime"
_CLASSES = "LoraAdapter", "RunOptions", "SessionOptions"
_ADDING = "add_", "clear_", "register_", "set_", "Load"

Call = tuple[str, tuple[Any, ...]]
"""A method's name, and its arguments."""
_calls: "weakref.WeakKeyDictionary[Any, list[Call]]" = weakref.WeakKeyDictionary()
seeds: list[int] = []
"""Holds what `onnxruntime.set_seed` was last given."""


def calls_on(options: object) -> list[Call] | None:
    """None for an object that was made before the watch began."""
    return _calls.get(options)


def start() -> None:
    if engine := sys.modules.get(_ENGINE):
        _watch(engine)
    else:
        sys.meta_path.insert(0, _WhenImported())


class _WhenImported:
    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _ENGINE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _WatchingLoader(spec, spec.loader)  # type: ignore[assignment]
        return spec


class _WatchingLoader:
    def __init__(self, spec: ModuleSpec, loader: Any) -> None:
        self._spec, self._loader = spec, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _watch(module)


def _watch(engine: Any) -> None:
    if not hasattr(engine, "set_seed") or hasattr(engine.set_seed, "__wrapped__"):
        return  # It is still being imported, or is watched already.
    for kind in (getattr(engine, name) for name in _CLASSES):
        for name in dir(kind):
            if name == "__init__" or name.startswith(_ADDING):
                setattr(kind, name, _recording(name, getattr(kind, name)))
    native = engine.capi._pybind_state
    native.get_default_session_options = engine.SessionOptions  # Equal to it, and watched.
    set_seed = engine.set_seed

    @functools.wraps(set_seed)
    def record_seed(seed: int) -> None:
        set_seed(seed)
        seeds[:] = [seed]

    engine.set_seed = record_seed


def _recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def record(self: object, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        if name == "Load":  # The engine has read the adapter, and its file may go now.
            arguments = (sys.modules[_ENGINE].AdapterFormat.read_adapter(*arguments),)
        if name == "__init__":
            _calls[self] = []
        elif (calls := _calls.get(self)) is not None:
            copied = (a.copy() if type(a) in (list, dict) else a for a in arguments)
            calls.append((name, (*copied, *keywords.values())))
        return result

    return record
