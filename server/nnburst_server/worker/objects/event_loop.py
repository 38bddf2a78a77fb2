"""The object's event loop. It runs on the worker's main thread, in slices between the calls.

Plain methods run on that thread too, but outside the loop, so they may call `asyncio.run`.
"""

import asyncio
import math
import os
import select
import selectors
import threading
import traceback
from collections.abc import Callable
from time import monotonic
from typing import Any

RunBetweenCalls = Callable[[Callable[[], None]], None]

_SLICE_SECONDS = 0.001
_LONGEST_WAIT_SECONDS = 3600.0


class _Selector(selectors.EpollSelector):
    """During a slice it stops the loop, where another selector would wait."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self.slice_ends_at = 0.0
        self.due = math.inf
        """When the loop next has work, unless a descriptor becomes ready first."""
        self._stop = stop

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not self.slice_ends_at:  # The object itself has called `run_until_complete`.
            return super().select(timeout)
        events, now = super().select(0), monotonic()
        if now > self.slice_ends_at or not (events or timeout == 0):
            self.due = now if events else math.inf if timeout is None else now + timeout
            self._stop()
        return events


class EventLoop(asyncio.SelectorEventLoop):
    def __init__(self, run_between_calls: RunBetweenCalls) -> None:
        self._waits = _Selector(self.stop)
        self._run_between_calls = run_between_calls
        self._has_slice_queued = False
        self._slice_ended = threading.Event()
        self._alarm = os.eventfd(0)
        super().__init__(self._waits)
        threading.Thread(target=self._watch, name="nnburst", daemon=True).start()

    def install(self) -> None:
        """Makes it this thread's loop, so that a constructor or a plain method can start a task."""
        asyncio.set_event_loop(self)
        get_running_loop, home = asyncio.get_running_loop, (os.getpid(), threading.get_ident())

        def running_loop_or_this() -> asyncio.AbstractEventLoop:
            is_home = not asyncio._get_running_loop() and home == (
                os.getpid(),
                threading.get_ident(),
            )
            return self if is_home else get_running_loop()

        asyncio.get_running_loop = asyncio.events.get_running_loop = running_loop_or_this

    def call_soon(self, *args: Any, **kwargs: Any) -> asyncio.Handle:  # type: ignore[override]
        self._note_work()
        return super().call_soon(*args, **kwargs)

    def call_at(self, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self._note_work()
        return super().call_at(*args, **kwargs)

    def close(self) -> None:
        """Does nothing, since later coroutines need the loop."""

    def _note_work(self) -> None:
        if not self._waits.slice_ends_at:
            self._queue_slice()

    def _queue_slice(self) -> None:
        if not self._has_slice_queued:
            self._has_slice_queued = True
            self._run_between_calls(self._run_slice)

    def _run_slice(self) -> None:
        self._has_slice_queued, waits = False, self._waits
        was_due, waits.due = waits.due, 0.0  # It stays so if a task stops the loop.
        waits.slice_ends_at = monotonic() + _SLICE_SECONDS
        try:
            self.run_forever()
        except BaseException:  # asyncio lets a task's SystemExit through.
            traceback.print_exc()
        waits.slice_ends_at = 0.0
        self._slice_ended.set()
        if waits.due != was_due:
            os.eventfd_write(self._alarm, 1)

    def _watch(self) -> None:
        """Waits in the loop's place, since the main thread waits for calls."""
        poller = select.poll()
        for descriptor in self._alarm, self._waits.fileno():
            poller.register(descriptor, select.POLLIN)
        while True:
            seconds = min(max(0.0, self._waits.due - monotonic()), _LONGEST_WAIT_SECONDS)
            if self._alarm in dict(poller.poll(math.ceil(seconds * 1000))):
                os.eventfd_read(self._alarm)
            else:
                self._slice_ended.clear()
                self._queue_slice()
                self._slice_ended.wait()
