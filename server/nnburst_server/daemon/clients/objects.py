"""What a session can own: prepared models and bursts."""

import itertools
import os
import threading
from typing import Self

from nnburst_shared.channel import mailbox
from nnburst_shared.channel.caller import Caller
from nnburst_shared.contract.errors import (
    GeneralFailureError,
    InvalidArgumentError,
    MissedDeadlineError,
)
from nnburst_shared.contract.types import ExecutionResult
from nnburst_shared.system.clock import deadline_after, seconds_left

from ... import control
from ..catalogue.loaded_model import Replica
from ..catalogue.models import Catalogue
from ..rpc.preparation import Ranking

_RELEASE_SECONDS = 1.0
_numbers = itertools.count(1)


class PreparedModelHandle:
    """Takes over a hold on the model. That and its state last until its bursts close too."""

    def __init__(self, models: Catalogue, replica: Replica, ranking: Ranking) -> None:
        self.replica = replica
        self.ranking = ranking
        self.number = next(_numbers)
        self._models = models
        self._users = 1

    def retain(self) -> None:
        with self._models.changed:
            if not self._users:
                raise InvalidArgumentError("the prepared model has been released")
            self._users += 1

    def reset(self, deadline: int | None) -> None:
        self.replica.worker.call(control.ResetState(self.number), deadline)

    def close(self) -> None:
        with self._models.changed:
            self._users -= 1
            if not self._users:
                self.replica.worker.post(control.ForgetState(self.number))
                self._models.release(self.replica.model)


class BurstHandle:
    """A burst in a worker. Unless the client takes its channel, the daemon calls through it."""

    def __init__(self, prepared: PreparedModelHandle) -> None:
        self.ticket = os.urandom(mailbox.TICKET_BYTES)
        self.worker = prepared.replica.worker
        self._prepared = prepared
        self._caller: Caller | None = None
        self._in_flight = threading.Lock()
        self._running = 0
        self._cancelled = 0
        prepared.retain()

    @classmethod
    def open(
        cls,
        prepared: PreparedModelHandle,
        client: int,
        takes_hints: bool,
        relay: bool,
        deadline: int | None,
    ) -> Self:
        burst = cls(prepared)
        ticket, worker = burst.ticket, burst.worker
        command = control.OpenBurst(
            ticket,
            prepared.replica.number,
            prepared.number,
            client,
            takes_hints,
            *prepared.ranking,
        )
        try:
            worker.call(command, deadline)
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
            raise GeneralFailureError("the burst already has an execution in flight")
        try:
            self._running = sequence
            if 0 < sequence <= self._cancelled:
                raise MissedDeadlineError("the execution was cancelled")
            return self._caller.execute(invocation, deadline, mode)
        finally:
            self._in_flight.release()

    def cancel(self, sequence: int) -> None:
        """`sequence` counts the client's calls: on the channel if it has it, else over gRPC."""
        if not self._caller:
            self.worker.post(control.Cancel(self.ticket, sequence))
            return
        self._cancelled = max(self._cancelled, sequence)
        posted = self._caller.sequence  # Read first, so that it cannot be a later call's.
        if self._running <= sequence and self._in_flight.locked():
            self.worker.post(control.Cancel(self.ticket, posted))

    def settle(self, deadline: int | None) -> None:
        """Waits until the worker has let go of the last execution."""
        if not self._in_flight.acquire(timeout=seconds_left(deadline)):
            raise MissedDeadlineError("the cancelled execution was still running at the deadline")
        try:
            if self._caller:
                self._caller.settle(deadline)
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
        self._prepared.close()
