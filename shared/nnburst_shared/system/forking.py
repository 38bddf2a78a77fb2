"""Lets objects drop, in a forked child, what belongs to the parent."""

import os
from typing import Protocol

from .weak_bag import WeakBag


class Inheritable(Protocol):
    def _after_fork(self) -> None: ...


_watched: WeakBag[Inheritable] = WeakBag()


def watch(instance: Inheritable) -> None:
    """Has `instance._after_fork()` called in every child forked while it lives."""
    _watched.add(instance)


def _tell_watched() -> None:
    for instance in _watched:
        instance._after_fork()


os.register_at_fork(after_in_child=_tell_watched)
