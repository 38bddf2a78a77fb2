"""Threads for calls. Each kind of call has a lane, so that a flood of one kind starves no other."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import Error, ResourceExhaustedError, from_exception

_Job = Callable[[], None]
_IDLE_SECONDS = 5.0
_LASTING_THREADS = 2


class _Refusal(threading.local):
    error: Error | None = None


_refusal = _Refusal()


def refusal() -> Error | None:
    """Why its lane has no room for this thread's job, if so. Every job must ask this first."""
    return _refusal.error


class Threads:
    """Threads start when they are needed, and end when they have been idle for a while."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[_Job]] = []
        self._last_resort: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        threading.Thread(target=self._stand_by, name="last resort", daemon=True).start()

    def start(self, job: _Job) -> None:
        """Raises RuntimeError if no thread can start."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], name="call", daemon=True).start()
        inbox.put(job)

    def squeeze_in(self, job: _Job) -> None:
        """Runs a job that never waits, in a thread that is always there."""
        self._last_resort.put(job)

    def _stand_by(self) -> None:
        while True:
            self._last_resort.get()()

    def _serve(self, inbox: queue.SimpleQueue[_Job]) -> None:
        patience: float | None = None
        while True:
            try:
                inbox.get(timeout=patience)()
            except queue.Empty:
                patience = None
                with suppress(ValueError):  # It has just been given a job.
                    if len(self._idle) > _LASTING_THREADS:
                        return self._idle.remove(inbox)
            else:
                patience = _IDLE_SECONDS
                self._idle.append(inbox)


class Lane(ThreadPoolExecutor):
    """Runs `most` jobs at once. Further ones wait, unless the jobs are streams, which never end.

    A job that finds no room runs all the same, sees `refusal`, and tells its caller. gRPC has no
    other way to refuse it, and its server would end if `submit` raised. gRPC also demands this
    base class.
    """

    def __init__(
        self,
        threads: Threads,
        what: str,
        most: int,
        are_streams: bool = False,
        is_vital: bool = False,
    ) -> None:
        """With `is_vital`, the jobs are quick, and are done even if no thread can start."""
        self._pool = threads
        self._what = what
        self._most = most
        self._most_waiting = 0 if are_streams else limits.WAITING_CALLS
        self._is_vital = is_vital
        self._lock = threading.Lock()
        self._running = 0
        self._waiting: deque[_Job] = deque()

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self.start(partial(_run, future, work, arguments, keywords))
        return future

    def start(self, job: _Job) -> None:
        """For a job that raises nothing."""
        with self._lock:
            error: Error | None = None
            if self._running < self._most:
                try:
                    self._pool.start(partial(self._work, [job]))
                    self._running += 1
                    return
                except (RuntimeError, MemoryError) as failure:
                    error = from_exception(failure)
            if self._running and len(self._waiting) < self._most_waiting:
                self._waiting.append(job)
                return
        if not (error and self._is_vital):
            most = self._most + self._most_waiting
            text = (
                f"the driver is at its limit of {most} {self._what}; end some, or try again later"
            )
            job = partial(_refuse, error or ResourceExhaustedError(text), job)
        self._pool.squeeze_in(job)

    def _work(self, next_job: list[_Job]) -> None:
        """The job is in a list so that nothing keeps its request once it is done."""
        while next_job:
            next_job.pop()()
            with self._lock:
                if self._waiting:
                    next_job.append(self._waiting.popleft())
                else:
                    self._running -= 1


def _run(
    future: Future[Any],
    work: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)
            del future  # Or the traceback would make a cycle, which keeps the request in memory.


def _refuse(error: Error, job: _Job) -> None:
    _refusal.error = error
    job()
    _refusal.error = None
