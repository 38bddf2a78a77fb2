"""Gives each call a lane, and runs it again after a crash."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from grpc import ServicerContext

from nnburst_shared.channel.mailbox import RUN, RUN_ALONE
from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import (
    DeadObjectError,
    GeneralFailureError,
    InvalidArgumentError,
    MissedDeadlineError,
    StateLostError,
    past_limit,
)
from nnburst_shared.contract.types import Interface
from nnburst_shared.system.clock import seconds_left

from ...catalogue.models import Catalogue
from ...clients.objects import PreparedModelHandle
from ..preparation import Ranking
from .lane import Lane
from .messages import Answer, InferRequest
from .regions import Regions

_MOST_ATTEMPTS = 8
_MOST_IDLE_BYTES = 256 << 20
_IDLE_SECONDS = 60.0


class SequenceStep(NamedTuple):
    """A call's place in a sequence, which has a state of its own."""

    sequence: int | str
    is_first: bool
    is_last: bool


@dataclass
class _Sequence:
    lane: Lane | None = None
    used_at: float = field(default_factory=monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def end(self) -> None:
        lane, self.lane = self.lane, None
        if lane:
            lane.close()


class InferenceRunner:
    def __init__(self, models: Catalogue) -> None:
        self.regions = Regions()
        self._models = models
        self._called_at = monotonic()
        self._lock = threading.Lock()
        self._idle: list[tuple[Lane, float]] = []
        self._sequences: dict[tuple[str, int | str], _Sequence] = {}

    @property
    def idle_seconds(self) -> float:
        return monotonic() - self._called_at

    def interface(self, name: str, deadline: int | None, caller: ServicerContext) -> Interface:
        """Waits until the model is ready."""
        prepared = self._prepare(name, deadline, caller)
        prepared.close()
        return prepared.replica.interface

    def run(
        self, name: str, call: InferRequest, deadline: int | None, caller: ServicerContext
    ) -> dict[str, Answer]:
        crashes, self._called_at = 0, monotonic()
        for attempts_left in reversed(range(_MOST_ATTEMPTS)):
            try:
                return self._run_once(name, call, deadline, RUN_ALONE if crashes else RUN, caller)
            except DeadObjectError as error:
                crashes += error.was_running
                if crashes == 2 or not attempts_left:
                    raise
        raise AssertionError("the last attempt returns or raises")

    def run_step(
        self,
        name: str,
        call: InferRequest,
        step: SequenceStep,
        deadline: int | None,
        caller: ServicerContext,
    ) -> dict[str, Answer]:
        with self._lock:
            if (key := (name, step.sequence)) not in self._sequences and step.is_first:
                if len(self._sequences) >= limits.OBJECTS_PER_CLIENT:
                    raise past_limit(
                        "sequences", len(self._sequences) + 1, limits.OBJECTS_PER_CLIENT
                    )
                self._sequences[key] = _Sequence()
            sequence = self._sequences.get(key) or _Sequence()
            sequence.used_at = self._called_at = monotonic()
        if not sequence.lock.acquire(timeout=seconds_left(deadline)):
            raise MissedDeadlineError("an earlier call of the sequence is still running")
        try:
            if step.is_first:
                sequence.end()
                sequence.lane = Lane(self._prepare(name, deadline, caller), deadline)
            if not sequence.lane:
                raise InvalidArgumentError(
                    f"the sequence {step.sequence!r} has ended or not begun; set sequence_start"
                )
            return sequence.lane.run(call, deadline, RUN, caller.add_callback)
        except DeadObjectError:
            sequence.end()
            raise StateLostError("the worker died with the sequence's state; start anew") from None
        finally:
            if step.is_last:
                sequence.end()
            sequence.used_at = monotonic()
            sequence.lock.release()

    def tidy(self) -> None:
        """Lets go of unregistered regions, and of lanes and sequences that lie unused."""
        registered = {region.token for region in self.regions.all().values()}
        oldest = monotonic() - _IDLE_SECONDS
        with self._lock:
            self._drop_idle(
                lambda lane, since: since < oldest or bool(lane.replica.worker.exit_reason)
            )
            for lane, _ in self._idle:
                lane.keep_only(registered)
            for key, sequence in list(self._sequences.items()):
                if sequence.lock.acquire(blocking=False):
                    if sequence.lane and sequence.used_at >= oldest:
                        sequence.lane.keep_only(registered)
                    elif sequence.used_at < monotonic() - 1:  # Or its first call is on its way.
                        self._sequences.pop(key).end()
                    sequence.lock.release()

    def _run_once(
        self,
        name: str,
        call: InferRequest,
        deadline: int | None,
        mode: int,
        caller: ServicerContext,
    ) -> dict[str, Answer]:
        lane = self._take_idle(name) or Lane(self._prepare(name, deadline, caller), deadline)
        try:
            answers = lane.run(call, deadline, mode, caller.add_callback)
        except (InvalidArgumentError, GeneralFailureError):
            self._give_back(lane)
            raise
        except BaseException:
            lane.close()
            raise
        self._give_back(lane)
        return answers

    def _prepare(
        self, name: str, deadline: int | None, caller: ServicerContext
    ) -> PreparedModelHandle:
        source, model = self._models.served[name]
        replica = self._models.acquire(model.key, source, deadline, caller.is_active)
        return PreparedModelHandle(self._models, replica, Ranking())

    def _take_idle(self, name: str) -> Lane | None:
        replica = self._models.served[name][1].replica
        with self._lock:
            for position in reversed(range(len(self._idle))):
                if self._idle[position][0].replica is replica:
                    return self._idle.pop(position)[0]
        return None

    def _give_back(self, lane: Lane) -> None:
        with self._lock:
            self._idle.append((lane, monotonic()))
            while sum(idle.own_bytes for idle, _ in self._idle) > _MOST_IDLE_BYTES:
                self._idle.pop(0)[0].close()

    def _drop_idle(self, is_stale: Callable[[Lane, float], bool]) -> None:
        for entry in [entry for entry in self._idle if is_stale(*entry)]:
            self._idle.remove(entry)
            entry[0].close()
