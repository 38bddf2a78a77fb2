"""A run that its caller does not block on. The caller watches a descriptor, and lets it advance."""

import os
import select
import threading
import types
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from functools import partial

from nnburst_shared.channel.caller import RECHECK_SECONDS, Caller
from nnburst_shared.contract.errors import (
    DeadObjectError,
    MissedDeadlineError,
    OutputInsufficientSizeError,
)
from nnburst_shared.system.clock import seconds_left

from .placed_call import Plan
from .slot import Lane


class _Job:
    """For the rare steps that block: opening a burst, recovery, and any call over gRPC."""

    def __init__(self, work: Callable[[], object], ends_run: bool) -> None:
        self.ends_run = ends_run
        self.outcome: Future[object] = Future()
        self.descriptor = os.eventfd(0)
        weakref.finalize(self, os.close, self.descriptor)
        threading.Thread(target=self._run, args=[work], name="nnburst", daemon=True).start()

    def _run(self, work: Callable[[], object]) -> None:
        try:
            self.outcome.set_result(work())
        except Exception as error:
            self.outcome.set_exception(error)
        os.eventfd_write(self.descriptor, 1)


class Flight:
    def __init__(self, lane: Lane, plan: Plan, deadline: int | None, is_awaited: bool) -> None:
        self._lane = lane
        self._plan = plan
        self._deadline = deadline
        self._channel: Caller | None = None
        self._job: _Job | None = None
        if lane.is_ready:
            self._attempt(self._post)
        elif is_awaited and lane.uses_channel:
            self._job = _Job(lambda: lane.make_ready(plan, deadline), ends_run=False)
        else:  # Nothing would post the call before its caller came back to wait.
            self._job = _Job(lambda: lane.execute(plan, deadline), ends_run=True)

    def advance(self, is_overdue: bool = False) -> bool:
        """Whether the run has ended, with its results in the plan. Raises if it has failed."""
        if job := self._job:
            if not job.outcome.done():
                return False
            if job.ends_run:
                job.outcome.result()
                return True
            self._job = None
            self._attempt(job.outcome.result)
            if not self._job:
                self._attempt(self._post)
            return self.advance()
        return bool(self._attempt(lambda: self._collect(is_overdue)))

    def wait(self, until: int | None) -> bool:
        """Blocks until the run has ended, or `until` has passed."""
        is_overdue = False
        while not self.advance(is_overdue):
            if not seconds_left(until):
                return False
            readable = select.poll()
            readable.register(self._descriptor, select.POLLIN)
            is_overdue = not readable.poll(1000 * seconds_left(until, self._patience))
        return True

    async def wait_on_loop(self) -> None:
        """If it is cancelled, so is the run."""
        try:
            # A small model has answered by the time that the loop has gone round once.
            await _one_turn()
            is_overdue = False
            while not self.advance(is_overdue):
                is_overdue = not await _readable(self._descriptor, self._patience)
        except Exception:
            raise
        except BaseException:
            self._lane.give_up()
            raise

    def leave(self, until: int | None) -> None:
        """Waits until a run that was cancelled has stopped using its lane."""
        if self._job and not wait([self._job.outcome], seconds_left(until)).done:
            raise MissedDeadlineError("a run that was cancelled had not ended by the deadline")

    async def leave_on_loop(self, until: int | None) -> None:
        while self._job and not self._job.outcome.done() and seconds_left(until):
            await _readable(self._job.descriptor, seconds_left(until))

    @property
    def _descriptor(self) -> int:
        if self._job:
            return self._job.descriptor
        assert self._channel
        return self._channel.fileno()

    @property
    def _patience(self) -> float:
        return RECHECK_SECONDS if self._job else seconds_left(self._deadline, RECHECK_SECONDS)

    def _post(self) -> None:
        self._channel = self._lane.make_ready(self._plan, self._deadline)._post(self._deadline)

    def _collect(self, is_overdue: bool) -> bool:
        assert self._channel
        if result := self._channel.poll(is_overdue):
            self._lane.finish(self._plan, result.output_shapes)
        return result is not None

    def _attempt(self, step: Callable[[], object]) -> object:
        try:
            return step()
        except (DeadObjectError, OutputInsufficientSizeError) as error:
            self._channel = None
            resume = partial(self._lane.resume, self._plan, self._deadline, error)
            self._job = _Job(resume, ends_run=True)
            return False


@types.coroutine
def _one_turn() -> Generator[None, None, None]:
    yield


async def _readable(descriptor: int, seconds: float) -> bool:
    import asyncio  # Slow to import, and loaded already if this runs.

    loop = asyncio.get_running_loop()
    woken: asyncio.Future[bool] = loop.create_future()

    def wake(is_readable: bool) -> None:
        if not woken.done():
            woken.set_result(is_readable)

    loop.add_reader(descriptor, wake, True)
    timer = loop.call_later(seconds, wake, False)
    try:
        return await woken
    finally:
        timer.cancel()
        loop.remove_reader(descriptor)
