"""The daemon's side of a burst."""

import os
import threading
from typing import Self

from nnburst_shared.channel import mailbox
from nnburst_shared.channel.caller import Caller
from nnburst_shared.contract.errors import BusyError, InvalidArgumentError, MissedDeadlineError
from nnburst_shared.contract.types import ExecutionResult
from nnburst_shared.system import capacity
from nnburst_shared.system.clock import deadline_after, seconds_left

from ... import control
from ..supervision.worker_process import await_answer
from .prepared_model import PreparedModelHandle

_RELEASE_SECONDS = 1.0


class BurstHandle:
    """A burst in a worker. Unless the client takes its channel, the daemon calls through it."""

    def __init__(self, prepared: PreparedModelHandle) -> None:
        self.ticket = os.urandom(mailbox.TICKET_BYTES)
        self.worker = prepared.worker
        self._prepared = prepared
        self._caller: Caller | None = None
        self._in_flight = threading.Lock()
        self._holds_model = threading.Lock()
        self._running = 0
        self._cancelled = 0
        prepared.retain()
        self._answered = 0, 0
        """The latest call that succeeded, as the client counts and as the channel does."""

    @classmethod
    def open(
        cls,
        prepared: PreparedModelHandle,
        takes_hints: bool,
        relay: bool,
        deadline: int | None,
    ) -> Self:
        if relay:
            capacity.check_room("another burst", capacity.FOR_CLIENTS)
        burst = cls(prepared)
        ticket, worker = burst.ticket, burst.worker
        try:
            await_answer(prepared.open_burst(ticket, takes_hints), deadline)
            if relay:
                burst._caller = Caller.connect(
                    worker.socket_path,
                    ticket,
                    lambda sequence: worker.post(control.Cancel(ticket, sequence)),
                    deadline,
                )
        except BaseException:
            burst.close()
            raise
        return burst

    def execute(
        self, invocation: bytes, deadline: int | None, sequence: int = 0, mode: int = mailbox.RUN
    ) -> ExecutionResult:
        if not self._caller:
            raise InvalidArgumentError("this burst executes through its channel")
        if not self._in_flight.acquire(blocking=False):
            if not self._cancelled or self._running > self._cancelled:
                raise BusyError("the burst already has an execution in flight")
            self._wait_for_cancelled_call(deadline)
        try:
            self._running = sequence
            self._caller.wait_until_released(deadline)
            if 0 < sequence <= self._cancelled:
                raise MissedDeadlineError("the execution was cancelled")
            result = self._caller.execute(invocation, deadline, mode)
            self._answered = sequence, self._caller.sequence
            if 0 < sequence <= self._cancelled:
                self._caller.give_up(self._caller.sequence)
                raise MissedDeadlineError("the execution was cancelled")
            return result
        finally:
            self._in_flight.release()

    @property
    def version(self) -> int:
        """Of the name that it follows, as of its latest answer."""
        return self._caller.model_version if self._caller else 0

    def cancel(self, sequence: int) -> None:
        """`sequence` counts the client's calls: on the channel if it has it, else over gRPC."""
        if not self._caller:
            self.worker.post(control.Cancel(self.ticket, sequence))
            return
        self._cancelled = max(self._cancelled, sequence)
        posted = self._caller.sequence  # Read first, so that it cannot be a later call's.
        if self._running <= sequence and self._in_flight.locked():
            self._caller.cancel(posted)

    def give_up(self, sequence: int) -> None:
        """`cancel` by the client's own word. It may come when the reply is already on its way."""
        self.cancel(sequence)
        answered, posted = self._answered
        if self._caller and 0 < answered == sequence and posted == self._caller.sequence:
            self._caller.give_up(posted)

    @property
    def is_released(self) -> bool:
        return not self._in_flight.locked() and (not self._caller or self._caller.is_released)

    def wait_until_released(self, deadline: int | None) -> None:
        """Waits until the worker has let go of the last execution."""
        self._wait_for_cancelled_call(deadline)
        try:
            if self._caller:
                self._caller.wait_until_released(deadline)
        finally:
            self._in_flight.release()

    def reset(self, deadline: int | None) -> None:
        self._prepared.reset(deadline)

    def release_memory(self, token: int, wait: bool) -> None:
        command = control.ReleaseMemory(self.ticket, token)
        if wait:
            self.worker.call(command, deadline_after(_RELEASE_SECONDS))
        else:
            self.worker.post(command)

    def abandon(self) -> None:
        """Cancels its execution, and any later one."""
        self.worker.post(control.CloseBurst(self.ticket))

    def close(self) -> None:
        self.abandon()
        if self._caller:
            self._caller.close()
        if self._holds_model.acquire(blocking=False):  # Two threads may close it at once.
            self._prepared.close()

    def _wait_for_cancelled_call(self, deadline: int | None) -> None:
        if not self._in_flight.acquire(timeout=seconds_left(deadline)):
            raise MissedDeadlineError("the cancelled execution was still running at the deadline")
