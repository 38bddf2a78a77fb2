"""Fences, which any process that knows their names can signal and wait on."""

import secrets
import threading
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any, NamedTuple

from nnburst_shared.contract.errors import (
    Error,
    GeneralFailureError,
    InvalidArgumentError,
    MissedDeadlineError,
)
from nnburst_shared.contract.types import Timing
from nnburst_shared.system.clock import seconds_left

# A fence's owner may let go of it before another process has begun to wait.
_REMEMBERED_FENCES = 4096


class Outcome(NamedTuple):
    error: Error | None = None
    timing_launched: Timing = Timing()
    timing_fenced: Timing = Timing()


class FenceState:
    """A fence. The session that created it closes it."""

    def __init__(self, table: "Fences", is_of_execution: bool) -> None:
        self.name = secrets.token_bytes(16)
        self.is_of_execution = is_of_execution
        self.outcome: Future[Outcome] = Future()
        self._table = table

    def resolve(self, outcome: Outcome) -> None:
        with suppress(InvalidStateError):  # The first outcome stands.
            self.outcome.set_result(outcome)

    def abandon(self, reason: str) -> None:
        if not self.is_of_execution:
            self.resolve(Outcome(GeneralFailureError(reason)))

    def close(self) -> None:
        self.abandon("the fence's owner released it, or died, without signalling it")
        self.outcome.add_done_callback(lambda _: self._table.retire(self))


class Fences:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._live: dict[bytes, FenceState] = {}
        self._retired: dict[bytes, FenceState] = {}

    def create(self, is_of_execution: bool = False) -> FenceState:
        fence = FenceState(self, is_of_execution)
        with self._lock:
            self._live[fence.name] = fence
        return fence

    def get(self, name: bytes) -> FenceState:
        with self._lock:
            if fence := self._live.get(name) or self._retired.get(name):
                return fence
        raise InvalidArgumentError("there is no such fence: it is long gone, or another driver's")

    def retire(self, fence: FenceState) -> None:
        with self._lock:
            self._retired[fence.name] = self._live.pop(fence.name, fence)
            if len(self._retired) > _REMEMBERED_FENCES:
                del self._retired[next(iter(self._retired))]

    def abandon_all(self) -> None:
        with self._lock:
            fences = list(self._live.values())
        for fence in fences:
            fence.abandon("the driver is stopping")


def await_fences(
    fences: Iterable[FenceState], deadline: int | None, given_up: Future[Any]
) -> Outcome:
    """Returns once all have signalled, or with the outcome of the first that goes into error."""
    pending = {fence.outcome for fence in fences}
    outcome = Outcome()
    while pending and not outcome.error:
        done = wait([given_up, *pending], seconds_left(deadline), FIRST_COMPLETED).done & pending
        if not done:
            raise MissedDeadlineError("a fence was still pending when the wait ended")
        pending -= done
        outcome = max((future.result() for future in done), key=lambda o: bool(o.error))
    return outcome
