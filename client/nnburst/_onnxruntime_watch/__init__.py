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

from .unwatched import Call, recover_calls

_ENGINE = "onnxruntime"
_CLASSES = "LoraAdapter", "RunOptions", "SessionOptions"
_ADDING = "add_", "clear_", "register_", "set_", "Load"

_calls: "weakref.WeakKeyDictionary[Any, list[Call] | None]" = weakref.WeakKeyDictionary()
seeds: list[int] = []
"""Holds what `onnxruntime.set_seed` was last given."""


def calls_on(options: object) -> list[Call] | None:
    """None for an object to which something unknown was added before the watch began."""
    if (calls := _calls.get(options)) is None and options not in _calls:
        kinds = (getattr(sys.modules[_ENGINE], name) for name in _CLASSES)
        kind = next((kind for kind in kinds if issubclass(type(options), kind)), None)
        calls = _calls[options] = recover_calls(options, kind) if kind else None
    return calls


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
    _watch_copies(native.InferenceSession)
    set_seed = engine.set_seed

    @functools.wraps(set_seed)
    def record_seed(seed: int) -> None:
        set_seed(seed)
        seeds[:] = [seed]

    engine.set_seed = record_seed


def _watch_copies(session: Any) -> None:
    """A native session hands out a copy of its options, without their providers."""
    begin, copy = session.__init__, session.session_options.fget

    @functools.wraps(begin)
    def record(self: object, options: object, *arguments: Any, **keywords: Any) -> None:
        begin(self, options, *arguments, **keywords)
        calls = calls_on(options)
        _calls[self] = calls and [call for call in calls if not call[0].startswith("add_provider")]

    def recorded_copy(self: object) -> object:
        options = copy(self)
        if (calls := _calls.get(self)) is not None:
            _calls[options] = list(calls)
        return options

    session.__init__, session.session_options = record, property(recorded_copy)


def _recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def record(self: object, *arguments: Any, **keywords: Any) -> Any:
        calls = [] if name in ("__init__", "Load") else calls_on(self)  # These two start afresh.
        result = method(self, *arguments, **keywords)
        if name == "Load":  # The engine has read the adapter, and its file may go now.
            arguments = (sys.modules[_ENGINE].AdapterFormat.read_adapter(*arguments),)
        _calls[self] = calls
        if calls is not None and name != "__init__":
            copied = (a.copy() if type(a) in (list, dict) else a for a in arguments)
            calls.append((name, (*copied, *keywords.values())))
        return result

    return record
