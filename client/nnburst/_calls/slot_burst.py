"""A call slot's burst: opening it, and waiting until the worker has let go of it.

Both take longer than many callers allow for a call. So they go on in the background when a caller's
deadline passes, and the next call finds the work done.
"""

from contextlib import nullcontext, suppress
from functools import partial

from nnburst_shared.contract.errors import DeadObjectError, MissedDeadlineError
from nnburst_shared.system.background import BackgroundJob

from .. import hal
from .resilient_model import ResilientPreparedModel


class SlotBurst:
    def __init__(self, model: ResilientPreparedModel) -> None:
        self.burst: hal.Burst | None = None
        self._model = model
        self.prepared: hal.PreparedModel | None = None
        """What the burst was made from."""
        self._is_closed = False
        self._jobs: list[BackgroundJob] = []
        """Those that no caller is waiting for. A new call must wait until they are done."""
        self._releasing: BackgroundJob | None = None

    @property
    def is_opening(self) -> bool:
        return not self.burst

    @property
    def is_released(self) -> bool:
        burst = self.burst
        return not self._is_working() and (not burst or burst.is_released)

    def open(self, deadline: int | None, is_after_crash: bool = False) -> None:
        """After a crash, `burst` stays None if the next worker dies too."""
        if deadline is None:
            return self._open(is_after_crash)
        job = self.open_in_background(is_after_crash)
        if not job.wait(deadline):
            raise MissedDeadlineError("the model was not ready by the deadline")
        return job.raise_error()

    def open_in_background(self, is_after_crash: bool = False) -> BackgroundJob:
        self.track(job := BackgroundJob(partial(self._open, is_after_crash)))
        return job

    def track(self, job: BackgroundJob) -> None:
        """Counts the burst as in use until `job` is done."""
        for finished in [other for other in self._jobs if other.is_done]:
            with suppress(ValueError):
                self._jobs.remove(finished)
        self._jobs.append(job)

    def wait_for_jobs(self, deadline: int | None) -> None:
        if self._releasing and not self._releasing.wait(deadline):
            raise _still_running()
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
        self._is_closed, self.prepared = True, None
        self.drop()

    def _open(self, is_after_crash: bool) -> None:
        dead = self.prepared if is_after_crash else None
        try:
            self.prepared = prepared = self._model.prepared(None, dead)
            with suppress(DeadObjectError) if is_after_crash else nullcontext():
                self.burst = prepared.configure_execution_burst()
        finally:
            if self._is_closed:
                self.close()

    def _is_working(self) -> bool:
        return any(job and not job.is_done for job in (self._releasing, *self._jobs))

    def _wait_for_tracked_jobs(self, deadline: int | None) -> None:
        # The list is read again after each wait, since a job can start another.
        while job := next((job for job in self._jobs.copy() if not job.is_done), None):
            if not job.wait(deadline):
                raise _still_running()

    def _wait_for_worker(self, deadline: int | None) -> None:
        if burst := self.burst:
            with suppress(DeadObjectError):  # A dead worker holds nothing.
                burst.wait_until_released(deadline)


def _still_running() -> MissedDeadlineError:
    return MissedDeadlineError("the driver was still busy with an earlier call at the deadline")
