"""Gives each request of the protocol a workspace: a shared one, or its sequence's own."""

import queue
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, sleep
from typing import NamedTuple

from nnburst_shared.calls.workspaces import Workspaces
from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import (
    DeadObjectError,
    InvalidArgumentError,
    MissedDeadlineError,
    NameChangedError,
    ResourceExhaustedError,
    StateLostError,
    past_limit,
)
from nnburst_shared.contract.types import Interface
from nnburst_shared.system import capacity
from nnburst_shared.system.background import BackgroundJob
from nnburst_shared.system.clock import seconds_left
from nnburst_shared.system.segments import Segment

from ...catalogue.crash_history import CrashHistory
from ...catalogue.loaded_model import Client, Hold
from ...catalogue.versions import Overlay
from ...clients.prepared_model import PreparedModelHandle, SchedulingHints
from ...driver import Driver
from ..shares import Share
from .losses import Losses
from .messages import Answer, InferRequest
from .region_writers import RegionWriters
from .regions import Regions
from .requesters import Requester
from .workspace import InferenceWorkspace

_MOST_WITH_ABANDONED = 16
_MOST_IDLE_BYTES = 256 << 20
IDLE_SECONDS = 60.0
_CALLER_CHECK_SECONDS = 0.1
_TURN_CHECK_SECONDS = 2.0  # Thousands of gRPC streams may wait for a turn.
_DAEMON = Client(0)


class SequenceStep(NamedTuple):
    """A request's place in a sequence, which has a state of its own."""

    sequence: int | str
    is_first: bool
    is_last: bool


@dataclass(eq=False)
class _Sequence:
    workspace: InferenceWorkspace | None = None
    peers: set["_Sequence"] = field(default_factory=set)
    """The open sequences of its share. It is one of them for as long as it has a workspace."""
    used_at: float = field(default_factory=monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def end(self) -> None:
        self.peers.discard(self)
        workspace, self.workspace = self.workspace, None
        if workspace:
            workspace.close()


class InferenceRunner:
    def __init__(self, driver: Driver) -> None:
        self.regions = Regions()
        self._driver = driver
        self._called_at = monotonic()
        self._lock = threading.Lock()
        self._workspaces: dict[tuple[str, Share], Workspaces[InferenceWorkspace]] = {}
        self._sequences: dict[tuple[str, int | str], _Sequence] = {}
        self._open_sequences: dict[Share, set[_Sequence]] = {}
        self._region_writers = RegionWriters()
        self._crashes = CrashHistory()
        self._losses = Losses()

    @property
    def idle_seconds(self) -> float:
        return monotonic() - self._called_at

    def interface(self, name: str, deadline: int | None, caller: Requester) -> Interface:
        """Waits until the model is ready."""
        replica, _ = self._driver.names.follow(hold := _new_hold(name), deadline, caller.is_active)
        self._driver.models.release(hold)
        return replica.interface

    def run(
        self, request: InferRequest, deadline: int | None, caller: Requester, share: Share
    ) -> Answer:
        self._called_at = monotonic()
        self._wait_for_turn(request, deadline, caller)
        key, every = (request.name, share), self._workspaces
        workspaces = every.get(key) or every.setdefault(key, Workspaces(_MOST_WITH_ABANDONED))

        def new_workspace() -> InferenceWorkspace:
            unused = self._unused_workspaces(share)
            unused.sort(key=lambda workspace: workspace.used_at, reverse=True)
            self._close_unused(set(unused[share.turns.qsize() :]))  # Each has a descriptor.
            return self._new_workspace(request, share)

        def give_back() -> None:
            workspaces.give_back(workspace)
            share.turns.put(None)
            if self._workspaces.get(key) is not workspaces:  # The name has been unpublished.
                workspaces.close_unused(lambda workspace: True)
            self._limit_idle_memory()

        _take_turn(share, deadline, caller)
        try:
            while not (workspace := workspaces.take(new_workspace)).suits(request.interface):
                workspace.close()
        except BaseException:
            share.turns.put(None)
            raise
        return self._run_in(workspace, request, deadline, caller, give_back)

    def run_step(
        self,
        request: InferRequest,
        step: SequenceStep,
        deadline: int | None,
        caller: Requester,
        share: Share,
    ) -> Answer:
        self._wait_for_turn(request, deadline, caller)
        sequence = self._find_sequence(request.name, step)
        if not sequence.lock.acquire(timeout=seconds_left(deadline)):
            raise MissedDeadlineError("an earlier call of the sequence is still running")
        try:
            # A first step that timed out while its burst opened has left an unused workspace.
            if step.is_first and (not sequence.workspace or sequence.workspace.has_started_a_run):
                self._begin(sequence, self._new_workspace(request, share), share)
            if not sequence.workspace:
                raise InvalidArgumentError(
                    f"the sequence {step.sequence!r} has ended or not begun; set sequence_start"
                )
            if not sequence.workspace.suits(request.interface):
                raise StateLostError(
                    f"{request.name!r} was replaced during the sequence; start anew"
                )
            return self._run_in(sequence.workspace, request, deadline, caller, lambda: None)
        except (DeadObjectError, StateLostError):
            sequence.end()
            raise
        except ResourceExhaustedError:
            if step.is_first:  # Or a sequence that never began would keep its place.
                sequence.end()
            raise
        finally:
            if step.is_last and sequence.workspace and sequence.workspace.has_started_a_run:
                sequence.end()
            sequence.used_at = monotonic()
            sequence.lock.release()

    def tidy(self) -> None:
        """Lets go of unregistered regions, and of workspaces and sequences that lie unused."""
        self.regions.forget_deleted()
        registered = {region.token for region in self.regions.all().values()}
        oldest = monotonic() - IDLE_SECONDS
        for (name, share), workspaces in self._workspaces.copy().items():
            workspaces.close_unused(lambda one: one.used_at < oldest or one.has_lost_worker)
            if name not in self._driver.names.entries:
                self._workspaces.pop((name, share), workspaces).close_unused(lambda workspace: True)
        for workspace in self._unused_workspaces():
            workspace.keep_only(registered)
        self._losses.keep_only(self._driver.names.entries.copy())
        with self._lock:
            for key, sequence in list(self._sequences.items()):
                if sequence.lock.acquire(blocking=False):
                    if sequence.workspace and sequence.used_at >= oldest:
                        sequence.workspace.keep_only(registered)
                    elif sequence.used_at < monotonic() - 1:  # Or its first call is on its way.
                        if sequence.workspace:
                            self._losses.note_expired(key)
                        self._sequences.pop(key).end()
                    sequence.lock.release()

    def _run_in(
        self,
        workspace: InferenceWorkspace,
        request: InferRequest,
        deadline: int | None,
        caller: Requester,
        give_back: Callable[[], None],
    ) -> Answer:
        finish_writing = self._region_writers.add(request, caller)

        def end_call() -> None:
            try:
                if finish_writing:
                    workspace.link.wait_until_released(None)
            finally:
                give_back()
                if finish_writing:
                    finish_writing()

        try:
            return workspace.run(request, deadline, caller)
        except DeadObjectError as error:
            if error.was_running:
                self._crashes.record(_fingerprint(request), monotonic())
            raise
        finally:
            if finish_writing and not workspace.link.is_released:
                BackgroundJob(end_call)
            else:
                end_call()

    def _wait_for_turn(
        self, request: InferRequest, deadline: int | None, caller: Requester
    ) -> None:
        """The protocol does not tell callers apart, so it is the input that is made to wait."""
        self._region_writers.wait_for_abandoned(request, deadline)
        if self._crashes.is_empty(monotonic()):
            return
        fingerprint = _fingerprint(request)
        while wait := self._crashes.seconds_to_wait(fingerprint, monotonic()):
            if not seconds_left(deadline) or not caller.is_active():
                raise MissedDeadlineError("this input keeps crashing the model, and had to wait")
            sleep(seconds_left(deadline, min(wait, _CALLER_CHECK_SECONDS)))

    def _find_sequence(self, name: str, step: SequenceStep) -> _Sequence:
        with self._lock:
            if self._losses.take_expired(key := (name, step.sequence)) and not step.is_first:
                raise StateLostError(
                    f"the state of the sequence {step.sequence!r} was freed after "
                    f"{IDLE_SECONDS:g} s of silence; start anew with sequence_start"
                )
            if key not in self._sequences and step.is_first:
                self._sequences[key] = _Sequence()
            sequence = self._sequences.get(key) or _Sequence()
            sequence.used_at = self._called_at = monotonic()
            return sequence

    def _begin(self, sequence: _Sequence, workspace: InferenceWorkspace, share: Share) -> None:
        if not sequence.workspace:
            capacity.check_room("another sequence", capacity.FOR_NEWCOMERS)
        with self._lock:
            sequence.end()
            if len(peers := self._open_sequences.setdefault(share, set())) >= share.sequences:
                advice = "end some with sequence_end"
                if share.sequences < limits.SEQUENCES:
                    advice += ", or start the driver with a higher `ulimit -Hn`"
                raise past_limit("sequences", len(peers) + 1, share.sequences, advice)
            peers.add(sequence)
            sequence.workspace, sequence.peers = workspace, peers

    def _new_workspace(self, request: InferRequest, share: Share) -> InferenceWorkspace:
        prepare = partial(self._prepare, request.name)
        return InferenceWorkspace(request, prepare, partial(self._create_pool, share), self._losses)

    def _create_pool(self, share: Share, size: int) -> Segment:
        with suppress(ResourceExhaustedError):
            return share.create_pool(size)
        self._close_unused(set(self._unused_workspaces()))
        return share.create_pool(size)

    def _prepare(self, name: str, is_wanted: Callable[[], bool]) -> PreparedModelHandle:
        try:
            replica, _ = self._driver.names.follow(hold := _new_hold(name), None, is_wanted)
        except InvalidArgumentError:
            if (entry := self._driver.names.entries.get(name)) and not entry.version.is_object:
                raise
            raise NameChangedError(f"{name!r} has been unpublished") from None
        return PreparedModelHandle(self._driver.models, hold, replica, SchedulingHints())

    def _unused_workspaces(self, of: Share | None = None) -> list[InferenceWorkspace]:
        return [
            workspace
            for (_, share), workspaces in self._workspaces.copy().items()
            if of in (None, share)
            for workspace in (*workspaces.idle.copy(), *workspaces.abandoned)
        ]

    def _limit_idle_memory(self) -> None:
        unused = self._unused_workspaces()
        excess, surplus = sum(workspace.own_bytes for workspace in unused) - _MOST_IDLE_BYTES, set()
        for workspace in (
            sorted(unused, key=lambda workspace: workspace.used_at) if excess > 0 else ()
        ):
            if excess > 0:
                surplus.add(workspace)
                excess -= workspace.own_bytes
        self._close_unused(surplus)

    def _close_unused(self, surplus: set[InferenceWorkspace]) -> None:
        for workspaces in self._workspaces.copy().values() if surplus else ():
            workspaces.close_unused(surplus.__contains__)


def _take_turn(share: Share, deadline: int | None, caller: Requester) -> None:
    while True:
        try:
            return share.turns.get(timeout=seconds_left(deadline, _TURN_CHECK_SECONDS))
        except queue.Empty:
            if not seconds_left(deadline) or not caller.is_active():
                raise MissedDeadlineError("the driver was busy with other calls") from None


def _new_hold(name: str) -> Hold:
    return Hold(_DAEMON, None, name, overlay=Overlay())


def _fingerprint(request: InferRequest) -> Hashable:
    return hash((request.name, *request.inputs.items()))
