"""Where the object's code runs: on the main thread, on another thread, or in a task of the loop.

All bookkeeping stays on the main thread, so it needs no locks. It is written as *flows*. A flow is
a generator that yields a function whenever it must wait. That function starts the work, and has a
callback called on the main thread with the result.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from ...control.running_calls import CallTable
from .callers import Canceller
from .event_loop import EventLoop, RunBetweenCalls

T = TypeVar("T")
Wait = Callable[[Callable[[Any], None]], None]
Flow = Generator[Wait, Any, T]

_IDLE_SECONDS = 30.0


def drive(flow: Flow[None], value: object = None) -> None:
    """Runs a flow until it waits, and has it go on when that wait is over."""
    try:
        wait = flow.send(value)
    except StopIteration:
        return
    wait(partial(drive, flow))


def leave_native_loop(then: Callable[[None], None]) -> None:
    """A wait that is over at once. The native loop cannot wait, so it leaves the rest to Python.

    The rest never runs if the caller gives up. So a flow yields this before it changes anything.
    """
    then(None)


_Jobs = queue.SimpleQueue[Callable[[], None]]


class ThreadLane:
    """A thread that belongs to one call, and to that call's streams, until they let go of it."""

    def __init__(self, jobs: _Jobs, lanes: "Lanes") -> None:
        self._jobs, self._lanes = jobs, lanes

    def run(self, work: Callable[[], object]) -> Wait:
        """`work` must not raise."""
        post = self._lanes.run_between_calls
        return lambda then: self._jobs.put(lambda: post(partial(then, work())))

    def __del__(self) -> None:
        self._lanes.idle.append(self._jobs)


class TaskLane:
    """One task for a whole stream, since a timeout or a cancel scope must end in its own task."""

    def __init__(self, loop: EventLoop, run_between_calls: RunBetweenCalls) -> None:
        self._jobs: asyncio.Queue[tuple[Any, Any] | None] = asyncio.Queue()
        self._task = loop.create_task(self._serve(self._jobs, run_between_calls))

    def run(self, work: Callable[[], Awaitable[object]]) -> Wait:
        """`work` must not raise."""
        return lambda then: self._jobs.put_nowait((work, then))

    def __del__(self) -> None:
        self._jobs.put_nowait(None)

    @staticmethod
    async def _serve(jobs: "asyncio.Queue[Any]", post: RunBetweenCalls) -> None:
        while True:
            with suppress(asyncio.CancelledError):  # The object may cancel every task of its loop.
                if not (job := await jobs.get()):
                    return
                post(partial(job[1], await job[0]()))
                del job


class Lanes:
    def __init__(
        self,
        loop: EventLoop,
        run_between_calls: RunBetweenCalls,
        timed_work: Callable[[], AbstractContextManager[None]],
        table: CallTable,
    ) -> None:
        self.loop, self.canceller = loop, Canceller(loop)
        self.timed_work, self.table = timed_work, table
        self.run_between_calls = run_between_calls
        self.idle: list[_Jobs] = []

    def thread(self) -> ThreadLane:
        """Raises RuntimeError if no thread can start."""
        try:
            jobs = self.idle.pop()
        except IndexError:
            jobs = _Jobs()
            # With the main thread's context, which has what the building set, as `np.seterr` does.
            serve = partial(contextvars.copy_context().run, self._serve, jobs)
            threading.Thread(target=serve, name="nnburst", daemon=True).start()
        return ThreadLane(jobs, self)

    def task(self) -> TaskLane:
        return TaskLane(self.loop, self.run_between_calls)

    def _serve(self, jobs: _Jobs) -> None:
        while True:
            try:
                jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with suppress(ValueError):  # A stream has it, or a call has just taken it.
                    self.idle.remove(jobs)
                    return
