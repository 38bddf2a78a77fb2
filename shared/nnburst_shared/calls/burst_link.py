"""A workspace's burst: opening it, and waiting until the worker has let go of it.

Both take longer than many callers allow for a call. So they go on in the background when a caller's
deadline passes, and the next call finds the work done.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, Protocol, TypeVar

from ..contract.errors import DeadObjectError, MissedDeadlineError
from ..system.background import BackgroundJob

_NOT_READY = "the model was not ready by the deadline"
_STILL_RUNNING = "the driver was still busy with an earlier call at the deadline"


class Burst(Protocol):
    @property
    def is_released(self) -> bool: ...

    def wait_until_released(self, deadline: int | None) -> object: ...

    def close(self) -> None: ...


AnyBurst = TypeVar("AnyBurst", bound=Burst)


class BurstLink(Generic[AnyBurst]):
    def __init__(self) -> None:
        self.burst: AnyBurst | None = None
        self._is_closed = False
        self._jobs: list[BackgroundJob] = []
        """Those that no caller is waiting for. A new call must wait until they are done."""
        self._releasing: BackgroundJob | None = None

    @property
    def is_released(self) -> bool:
        """Whether the worker has let go of the last call. It never waits."""
        burst = self.burst
        return not self._is_working() and (not burst or burst.is_released)

    def open(self, connect: Callable[[], AnyBurst | None], deadline: int | None) -> None:
        if deadline is None:
            return self._open(connect)
        if not (job := self.open_in_background(connect)).wait(deadline):
            raise MissedDeadlineError(_NOT_READY)
        self._forget_finished_jobs()
        return job.raise_error()

    def open_in_background(self, connect: Callable[[], AnyBurst | None]) -> BackgroundJob:
        self.track(job := BackgroundJob(partial(self._open, connect)))
        return job

    def track(self, job: BackgroundJob) -> None:
        """Counts the burst as in use until `job` is done."""
        self._forget_finished_jobs()
        self._jobs.append(job)

    def wait_for_jobs(self, deadline: int | None) -> None:
        if self._releasing and not self._releasing.wait(deadline):
            raise MissedDeadlineError(_STILL_RUNNING if self.burst else _NOT_READY)
        self._wait_for_tracked_jobs(deadline)

    def wait_until_released(self, deadline: int | None) -> None:
        self.wait_for_jobs(deadline)
        self._wait_for_worker(deadline)

    def release_in_background(self) -> BackgroundJob:
        """Returns a job that is done when `is_released` is true."""

        def wait() -> None:
            self._wait_for_tracked_jobs(None)
            self._wait_for_worker(None)

        if not self._releasing or self._releasing.is_done:
            self._releasing = BackgroundJob(wait)
        return self._releasing

    def drop(self) -> None:
        burst, self.burst = self.burst, None
        if burst:
            burst.close()

    def close(self) -> None:
        self._is_closed = True
        self.drop()

    def _open(self, connect: Callable[[], AnyBurst | None]) -> None:
        self.burst = connect()
        if self._is_closed:
            self.drop()

    def _forget_finished_jobs(self) -> None:
        """Each holds a descriptor."""
        for finished in [other for other in self._jobs if other.is_done]:
            with suppress(ValueError):
                self._jobs.remove(finished)

    def _is_working(self) -> bool:
        return any(job and not job.is_done for job in (self._releasing, *self._jobs))

    def _wait_for_tracked_jobs(self, deadline: int | None) -> None:
        # The list is read again after each wait, since a job can start another.
        while job := next((job for job in self._jobs.copy() if not job.is_done), None):
            if not job.wait(deadline):
                raise MissedDeadlineError(_STILL_RUNNING if self.burst else _NOT_READY)

    def _wait_for_worker(self, deadline: int | None) -> None:
        if burst := self.burst:
            with suppress(DeadObjectError):  # A dead worker holds nothing.
                burst.wait_until_released(deadline)
