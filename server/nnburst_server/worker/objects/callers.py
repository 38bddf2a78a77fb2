"""Whether anybody still waits for a piece of work, and the cancelling of coroutines if not."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from nnburst_shared.objects import hosting

from . import directories
from .event_loop import EventLoop

_LEAST_PAUSE_SECONDS = 0.02
_PAUSE_SECONDS_FOR_EACH = 2e-4


class Caller(Protocol):
    def has_given_up(self) -> bool: ...


class Callers:
    """Those of a call, a batch or a stream. A thread that the work has started may outlast them."""

    __slots__ = ("are_gone", "directory", "waiting")

    def __init__(self, waiting: Sequence[Caller], directory: str = "") -> None:
        self.directory = directory
        """Theirs, or "" for the object's own."""
        self.waiting = waiting
        """Empty it when the work has ended."""
        self.are_gone = False
        """Whether the work may have been told so. Its result is then no answer."""

    def have_left(self) -> bool:
        if (waiting := self.waiting) and all(caller.has_given_up() for caller in waiting):
            self.are_gone = True
        return self.are_gone

    def enter(self) -> None:
        """The present context works for them from now on."""
        hosting.callers.set(self)
        if hosting.has_one_turn:
            hosting.latest_callers = self
        self.directory = self.directory or directories.home
        if directories.has_others or self.directory != directories.home:
            directories.enter(self.directory)


class Canceller:
    """It looks again and again, since a deadline passes without any message."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._tasks: dict[asyncio.Task[Any], Callers] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def watching(self, callers: Callers) -> Iterator[None]:
        """Cancels the present task, once, if they leave meanwhile."""
        task = asyncio.current_task()
        assert task
        self._tasks[task] = callers
        if not self._timer:
            self._look_later()
        try:
            yield
        finally:
            if not self._tasks.pop(task, None):
                task.uncancel()

    def _look_later(self) -> None:
        pause = max(_LEAST_PAUSE_SECONDS, len(self._tasks) * _PAUSE_SECONDS_FOR_EACH)
        self._timer = self._loop.call_later(pause, self._look)

    def _look(self) -> None:
        self._timer = None
        for task in [task for task, callers in self._tasks.items() if callers.have_left()]:
            del self._tasks[task]
            task.cancel()
        if self._tasks:
            self._look_later()
