"""Runs a call, or the steps of a stream, under PyTorch modes that reach nothing else.

A generator may yield inside `with torch.autocast(...)`, and a coroutine may wait there. So the
thread's modes are put aside after each step, and come back for the next.
"""

import sys
import types
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, TypeVar

from nnburst_shared.objects.modes import AUTOCAST_DEVICES, Modes, current_modes

T = TypeVar("T")


class _Snapshot:
    """Must be restored exactly once. Only a guard can put inference mode back, so this has one."""

    def __init__(self, torch: Any, is_inference: bool | None = None) -> None:
        """With `is_inference`, it also switches that mode."""
        self._torch = torch
        self._autocast = [
            (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in AUTOCAST_DEVICES
        ]
        has_grad, was_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._guard = torch.inference_mode(was_inference if is_inference is None else is_inference)
        self._guard.__enter__()
        if is_inference is None:
            torch.set_grad_enabled(has_grad)

    def restore(self) -> None:
        self._guard.__exit__(None, None, None)
        for device, is_enabled, dtype in self._autocast:
            self._torch.set_autocast_enabled(device, is_enabled)
            self._torch.set_autocast_dtype(device, dtype)
        self._torch.clear_autocast_cache()  # Or a later call could get the cast of an old weight.


_never_restored: list[_Snapshot] = []


class ModeScope:
    def __init__(self, wanted: Modes) -> None:
        self.wanted = wanted
        """The caller's. They are switched on over the thread's own."""
        self._outside: Modes = None
        self._inside: _Snapshot | None = None
        """Set while the code is suspended in a block that has changed the modes."""

    def run(self, step: Callable[[], T]) -> T:
        torch = _imported_torch()
        before = torch and self._enter(torch)
        try:
            return step()
        finally:
            if torch := torch or _imported_torch():
                self._inside = _Snapshot(torch) if current_modes() != self._outside else None
                before.restore() if before else _switch_all_off(torch)

    @types.coroutine
    def wait_for(self, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
        steps = awaitable.__await__()
        step: Callable[[], Any] = partial(steps.send, None)
        while True:
            try:
                signal = self.run(step)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            try:
                step = partial(steps.send, (yield signal))
            except BaseException as error:
                step = partial(steps.throw, error)

    def close(self) -> None:
        if inside := self._inside:
            self._inside, before = None, _Snapshot(sys.modules["torch"])
            inside.restore()
            before.restore()

    def _enter(self, torch: Any) -> _Snapshot:
        no_grad, is_inference, *dtypes = self.wanted or (False, False, "", "")
        before = _Snapshot(torch, is_inference or None)
        if self._inside:
            self._inside.restore()
            return before
        if no_grad:
            torch.set_grad_enabled(False)
        for device, dtype in zip(AUTOCAST_DEVICES, dtypes, strict=True):
            if dtype:
                torch.set_autocast_enabled(device, True)
                torch.set_autocast_dtype(device, getattr(torch, str(dtype)))
        self._outside = current_modes()
        return before


def merge(own: Modes, callers: Modes) -> Modes:
    if not (own and callers):
        return own or callers
    return callers[0] or own[0], callers[1] or own[1], callers[2] or own[2], callers[3] or own[3]


def _imported_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "inference_mode") else None


def _switch_all_off(torch: Any) -> None:
    """For a step that has imported PyTorch itself, so that there was nothing to put aside."""
    _never_restored.append(_Snapshot(torch, is_inference=False))
    for device in AUTOCAST_DEVICES:
        torch.set_autocast_enabled(device, False)
