"""Clean-up that runs when an object is collected.

weakref.finalize does not fit. It runs at exit before the handlers that were registered earlier,
which may still want to use a model. It also runs in a forked child, which owns nothing here.
"""

import atexit
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

_pending: dict["Finalizer", tuple[object, Callable[..., object], tuple[Any, ...]]] = {}


class Finalizer:
    """Runs `action` once: when it is called, when `owner` is collected, or as the process exits.

    A forked child runs it only with `in_children`, which is for closing inherited descriptors.
    """

    __slots__ = ("_pid",)

    def __init__(
        self, owner: object, action: Callable[..., object], *args: Any, in_children: bool = False
    ) -> None:
        _run_all_at_exit(pid := os.getpid())
        self._pid = None if in_children else pid
        _pending[self] = weakref.ref(owner, self), action, args

    @property
    def is_pending(self) -> bool:
        return self in _pending

    def __call__(self, _: object = None) -> None:
        if (entry := _pending.pop(self, None)) and self._pid in (None, os.getpid()):
            entry[1](*entry[2])


class _AfterExitHandlers:
    """atexit lets go of its handlers' arguments only when all the handlers have run."""

    def __init__(self, pid: int) -> None:
        self._pid = pid

    def __del__(self) -> None:
        if self._pid == os.getpid():
            for finalizer in reversed(_pending.copy()):
                finalizer()


@functools.cache
def _run_all_at_exit(pid: int) -> None:
    atexit.register(id, _AfterExitHandlers(pid))
