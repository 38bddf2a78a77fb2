"""A call that its caller does not block on, for `start` and for asyncio.

The caller watches a descriptor. That is the burst's channel, or else that of a thread which does
the rare steps that block: opening a burst, recovering from a crash, and any call over gRPC.
"""

import types
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial

from nnburst_shared.calls.workspaces import ABANDONED, FINISH, GIVE_UP, IDLE, START, WORKER_LET_GO
from nnburst_shared.contract.errors import (
    DeadObjectError,
    MissedDeadlineError,
    OutputInsufficientSizeError,
    StateLostError,
)
from nnburst_shared.system.background import BackgroundJob
from nnburst_shared.system.clock import seconds_left
from nnburst_shared.system.waiting import wait_for_descriptor

from .. import hal
from .placed_call import PlacedCall
from .workspace import Workspace

_POLL_SECONDS = 0.25
"""`hal.Execution.poll` must be called at least this often."""


class PendingCall:
    """Starts a call. Its workspace is RUNNING until `advance` ends it, or `cancel` does."""

    def __init__(self, workspace: Workspace, call: PlacedCall, deadline: int | None) -> None:
        self.has_failed = False
        self._workspace = workspace
        self._call = call
        self._deadline = deadline
        self._execution: hal.Execution | None = None
        self._job: BackgroundJob | None = None
        self._ends: list[str] = []
        self._burst = burst = workspace.link.burst
        can_post = workspace.state is IDLE and burst and burst.has_channel and burst.is_released
        workspace.move(START)
        try:
            if can_post:
                self._post()
            else:
                self._job = self._in_background(partial(workspace.execute, call, deadline))
        except BaseException:
            self.cancel()
            raise

    def advance(self) -> bool:
        """Returns whether the call has ended, with its results in place. Raises if it failed."""
        try:
            has_ended = self._poll()
        except Exception:
            self.has_failed = True
            self._workspace.move(GIVE_UP)
            raise
        if has_ended:
            self._workspace.move(FINISH)
        return has_ended

    def wait(self, until: int | None) -> bool:
        """Blocks until the call has ended, or `until` has passed."""
        while not self.advance():
            if not seconds_left(until):
                return False
            wait_for_descriptor(self._descriptor, seconds_left(until, self._longest_wait))
        return True

    async def wait_on_loop(self) -> None:
        """Cancelling the task cancels the call."""
        try:
            await _one_turn()  # A small model has answered when the loop has gone round once.
            while not self.advance():
                await _readable(self._descriptor, self._longest_wait)
        except BaseException:
            if not self.has_failed:
                self.cancel()
            raise

    def cancel(self) -> None:
        link = self._workspace.link
        if self._job:
            link.track(self._job)
        if self._workspace.state not in (IDLE, ABANDONED):
            self._workspace.move(GIVE_UP)
        if burst := link.burst:
            burst.cancel()
        self._note("cancelled")

    def _in_background(self, execute: Callable[[], object]) -> BackgroundJob:
        def job() -> None:
            try:
                execute()
            except StateLostError:
                self._note("lost")
                raise
            self._note("answered")

        return BackgroundJob(job)

    def _note(self, end: str) -> None:
        """A cancelled call leaves no state, and swallows no loss, whichever comes first."""
        self._ends.append(end)
        if (ends := set(self._ends)) == {"cancelled", "lost"}:
            self._workspace.report_loss()
        elif ends == {"cancelled", "answered"} and (burst := self._workspace.link.burst):
            burst.undo()

    @property
    def _descriptor(self) -> int:
        if self._job:
            return self._job.descriptor
        assert self._burst
        return self._burst.fileno()

    @property
    def _longest_wait(self) -> float:
        return _POLL_SECONDS if self._job else seconds_left(self._deadline, _POLL_SECONDS)

    def _post(self) -> None:
        self._execution = self._call.execution or self._workspace.bind(self._call, self._deadline)
        self._execution.start(self._deadline)

    def _poll(self) -> bool:
        if job := self._job:
            if is_done := job.is_done:
                job.raise_error()
            return is_done
        assert self._execution
        try:
            if result := self._execution.poll():
                self._workspace.accept(self._call, result)
        except (DeadObjectError, OutputInsufficientSizeError) as error:
            cause = error.with_traceback(None)
            self._job = self._in_background(
                partial(self._workspace.resume, self._call, self._deadline, cause)
            )
            return False
        return result is not None


async def make_ready(workspace: Workspace, deadline: int | None) -> None:
    """Waits on the event loop until the workspace is IDLE and has a burst."""
    link = workspace.link
    if workspace.state is ABANDONED:
        if not link.is_released:
            await _done(link.release_in_background(), deadline)
        workspace.move(WORKER_LET_GO)
    if not link.burst:
        workspace.move(START)
        try:
            await _done(job := link.open_in_background(workspace.connect), deadline)
        except BaseException:
            workspace.move(GIVE_UP)
            raise
        workspace.move(FINISH)
        with suppress(DeadObjectError):  # The call itself meets this again, and recovers.
            job.raise_error()


async def in_background(work: Callable[[], object], deadline: int | None) -> None:
    """Does something that blocks, without blocking the event loop."""
    await _done(job := BackgroundJob(work), deadline)
    job.raise_error()


async def _done(job: BackgroundJob, deadline: int | None) -> None:
    while not job.is_done:
        if not seconds_left(deadline):
            raise MissedDeadlineError("the model was not ready for this call by the deadline")
        await _readable(job.descriptor, seconds_left(deadline, _POLL_SECONDS))


@types.coroutine
def _one_turn() -> Generator[None, None, None]:
    yield


async def _readable(descriptor: int, seconds: float) -> None:
    import asyncio  # Slow to import, and loaded already if this runs.

    loop = asyncio.get_running_loop()
    woken: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    loop.add_reader(descriptor, wake)
    timer = loop.call_later(seconds, wake)
    try:
        await woken
    finally:
        timer.cancel()
        loop.remove_reader(descriptor)
