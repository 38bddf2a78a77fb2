"""Lets objects drop, in a forked child, what belongs to the parent."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from .weak_bag import WeakBag


class Inheritable(Protocol):
    def _after_fork(self) -> None: ...


_watched: WeakBag[Inheritable] = WeakBag()


def watch(instance: Inheritable) -> None:
    """Has `instance._after_fork()` called in every child forked while it lives."""
    _watched.add(instance)


def finalize(instance: object, cleanup: Callable[..., object], *args: Any) -> Callable[[], None]:
    """Like weakref.finalize, but a forked child never runs `cleanup`."""
    return weakref.finalize(instance, _run_in, os.getpid(), cleanup, args)


def _run_in(pid: int, cleanup: Callable[..., object], args: tuple[Any, ...]) -> None:
    if os.getpid() == pid:
        cleanup(*args)


def _tell_watched() -> None:
    for instance in _watched:
        instance._after_fork()


os.register_at_fork(after_in_child=_tell_watched)
