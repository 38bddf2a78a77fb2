"""Requests that the driver keeps: reusable executions, and runs that wait for fences."""

import itertools
import secrets
import threading
from concurrent.futures import Future
from contextlib import suppress

from grpc import ServicerContext

from nnburst_shared.channel.mailbox import CHECK
from nnburst_shared.contract import errors
from nnburst_shared.contract.errors import (
    Error,
    GeneralFailureError,
    InvalidArgumentError,
    MissedDeadlineError,
)
from nnburst_shared.contract.types import ExecutionResult
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import now, seconds_left

from .burst import BurstHandle
from .fences import FenceState, Outcome, await_fences
from .sessions import Session


class StoredExecution:
    """Owns a burst with one bound request. If released during a run, it closes after the run."""

    def __init__(
        self,
        burst: BurstHandle,
        request: pb.Request,
        config: pb.ExecutionConfig,
        deadline: int | None,
    ) -> None:
        self.burst = burst
        self.measures = config.measure_timing
        self._invocation = pb.Invocation(
            request=request, memory_identifier_tokens=range(len(request.pools)), config=config
        ).SerializeToString()
        self._lock = threading.Condition()
        self._users = 1
        self._is_running = False
        self._sequences = itertools.count(1)
        self._caller: ServicerContext | None = None
        try:
            self.output_shapes = burst.execute(self._invocation, deadline, mode=CHECK).output_shapes
        except BaseException:
            burst.close()
            raise

    def begin(self, deadline: int | None) -> None:
        """Marks it as running, until `end`. It waits only for a run whose caller has given up."""
        with self._lock:
            if self._caller and not self._caller.is_active():
                self._lock.wait_for(lambda: not self._is_running, seconds_left(deadline))
            if self._is_running or not self._users:
                raise GeneralFailureError("the execution is already in flight, or released")
            self._is_running = True
            self._users += 1

    def run(self, deadline: int | None) -> ExecutionResult:
        return self.burst.execute(self._invocation, deadline, next(self._sequences))

    def run_for(self, deadline: int | None, caller: ServicerContext) -> ExecutionResult:
        """Runs once. The run is cancelled if the caller gives up."""
        self.begin(deadline)
        try:
            self._caller, sequence = caller, next(self._sequences)
            caller.add_callback(lambda: self.burst.cancel(sequence))
            return self.burst.execute(self._invocation, deadline, sequence)
        finally:
            self.end()

    def end(self) -> None:
        with self._lock:
            self._is_running, self._caller = False, None
            self._lock.notify_all()
        self.close()

    def close(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        self.burst.close()


class FencedRun:
    """A run that waits for fences. It is cancelled if its session ends first."""

    def __init__(
        self,
        execution: StoredExecution,
        awaited: list[FenceState],
        deadline: int | None,
        duration: int | None,
    ) -> None:
        self._launched = now()
        self._execution = execution
        self._awaited = awaited
        self._deadline = deadline
        self._duration = duration
        self._closed: Future[None] = Future()
        self._session: Session | None = None
        for position, shape in enumerate(execution.output_shapes):
            if min(shape.dimensions, default=1) < 1:
                raise InvalidArgumentError(
                    f"output {position} of a fenced execution needs a known shape that is not "
                    "empty; give its dimensions"
                )
        for fence in self._awaited:
            if fence.outcome.done() and (error := fence.outcome.result().error):
                raise InvalidArgumentError(f"a fence to wait for is already in error: {error}")

    def start(self, session: Session, fence: FenceState) -> None:
        own_id, self._session = secrets.randbits(64), session
        self._execution.begin(self._deadline)
        try:
            session.add(own_id, self)
            threading.Thread(target=self._run, args=(session, own_id, fence), daemon=True).start()
        except BaseException:
            self._finish(session, own_id)
            raise

    def close(self) -> None:
        if self._session and self._session.closed:
            self._closed.set_result(None)
            self._execution.burst.abandon()

    def _run(self, session: Session, own_id: int, fence: FenceState) -> None:
        try:
            outcome = self._wait_and_run()
        except Exception as exception:
            outcome = Outcome(errors.from_exception(exception).with_traceback(None))
            with suppress(Error):  # The worker must write nothing after the signal.
                self._execution.burst.wait_until_released(None)
        self._finish(session, own_id)
        fence.resolve(outcome)

    def _finish(self, session: Session, own_id: int) -> None:
        session.release(own_id)
        self._execution.end()

    def _wait_and_run(self) -> Outcome:
        if error := await_fences(self._awaited, self._deadline, self._closed).error:
            raise GeneralFailureError(f"a fence that the execution waited for failed: {error}")
        ready = now()
        ends = [] if self._deadline is None else [self._deadline]
        if self._duration is not None:
            ends.append(min(ready + self._duration, 2**63 - 1))
        try:
            timing = self._execution.run(min(ends, default=None)).timing
        except MissedDeadlineError as missed:  # It was in time when it came, so this is transient.
            raise MissedDeadlineError(str(missed)) from None
        if not self._execution.measures:
            return Outcome()
        end = now()
        return Outcome(
            None,
            timing._replace(time_in_driver_ns=end - self._launched),
            timing._replace(time_in_driver_ns=end - ready),
        )
