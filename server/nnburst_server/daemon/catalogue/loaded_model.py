"""Keeps one model loaded for as long as anyone holds it."""

import itertools
import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple, Protocol

from nnburst_shared.contract import errors
from nnburst_shared.contract.errors import DeadObjectError, Error
from nnburst_shared.contract.types import Interface

from ... import control
from ...backends import ModelFile
from ...statistics.counters import Counters
from ..supervision.worker_process import WorkerProcess
from ..supervision.workers import Workers
from . import backoff
from .crash_history import CrashHistory
from .crash_report import describe_calls
from .model_states import (
    FAIL,
    FAILED,
    LOADED,
    LOADING,
    READY,
    RETIRED,
    RETRY,
    UNLOAD,
    UNLOADED,
    WAKE,
    ModelLife,
    ModelState,
)
from .object_sources import ObjectSource
from .object_states import StateFile
from .snapshots import snapshot
from .sources import Content, Source, Upload
from .versions import ModelKey, Overlay

_REMEMBERED_SOURCES = 8
_REMINDER_SECONDS = 5.0
_IDLE_CHECK_SECONDS = 0.1, 5.0
"""The least and the most between two attempts to unload a model."""
_numbers = itertools.count(1)


class Replica(NamedTuple):
    """A model in one worker. It dies with that worker."""

    model: "LoadedModel"
    worker: WorkerProcess
    number: int
    interface: Interface
    source: Source
    file: ModelFile


class Predecessor(NamedTuple):
    """The replica whose place a new version is to take."""

    replica: Replica
    is_update: bool
    """An update loads in the same worker, so that bursts and state can move to it."""


@dataclass
class Client:
    number: int
    """0 is the daemon itself."""
    pid: int = 0


@dataclass(eq=False)
class Hold:
    """It keeps a model in the catalogue. The catalogue's lock guards every attribute."""

    client: Client | None = None
    idle_limit: float | None = math.inf
    """The idle seconds after which it lets the model be unloaded. None: the driver's."""
    name: str = ""
    version: int = 0
    """Of that name."""
    overlay: Overlay | None = None
    """Set if it follows the name: it then moves to each new version."""
    is_passing: bool = False
    """Whether it lasts only while a name changes."""
    keep: float = 0.0
    """The seconds for which it wants the model to outlive its last client."""
    number: int = field(default_factory=itertools.count(1).__next__)
    """Workers know it as the owner of bursts and of state."""
    model: "LoadedModel | None" = None
    """None before it is attached, and once it has been released."""
    replica: Replica | None = None
    """Where its calls run. None until it is ready, and once its name has moved on without it."""


class Eviction(NamedTuple):
    reason: str
    is_for_a_new_worker: bool = False
    """If so the model is loaded again at once."""


class Budget(Protocol):
    """budget.py says what these do."""

    def admit(self, model: "LoadedModel") -> None: ...

    def watch(self, model: "LoadedModel") -> float: ...

    def check_fit(self, model: "LoadedModel") -> None: ...

    def finish(self, model: "LoadedModel") -> None: ...


class GpuBudget(Protocol):
    def check_fit(self, model: "LoadedModel") -> None: ...

    def make_way(self, failure: Error) -> bool: ...


class LoadedModel:
    """A model in the catalogue. Its thread loads it, and loads it again when its worker dies.

    `changed` guards every attribute.
    """

    def __init__(
        self,
        key: ModelKey,
        source: Source,
        workers: Workers,
        changed: threading.Condition,
        drivers_idle_limit: Callable[[], float],
        budget: Budget,
        gpu_budget: GpuBudget,
        predecessor: Predecessor | None,
    ) -> None:
        self.key = key
        self.name = source.name
        self.object_source = source if isinstance(source, ObjectSource) else None
        self.device = (self.object_source and self.object_source.device) or key.device.name
        """For `status`. The daemon gives every object a worker of the CPU's."""
        self.holds: set[Hold] = set()
        self.log_names: set[str] = set()
        """All names under which it has been held."""
        self.life = ModelLife()
        self.crashes = CrashHistory()
        self.replica: Replica | None = None
        self.worker: WorkerProcess | None = None
        self.error: Error | None = None
        """The last failure."""
        self.interface: Interface | None = None
        """None until it has loaded once."""
        self.is_unloading = False
        self.failed_loads = 0
        self.restarts = 0
        self.retry_at = 0.0
        """When a FAILED model is next loaded."""
        self.keep = 0.0
        """The longest that a client has asked for."""
        self.kept_until = 0.0
        """It stays until then though nobody holds it."""
        self.past_counters = Counters()
        self.size = 0
        """The memory that it took when it was last measured."""
        self.max_memory = self.object_source.max_memory if self.object_source else 0
        self.remark = ""
        """For `status`."""
        self.eviction: Eviction | None = None
        self.evicted_at = -math.inf
        self.loading_since = monotonic()
        self._log = logging.LoggerAdapter(logging.getLogger(__name__), {"models": self.log_names})
        self._ready_at = 0.0
        self._cannot_be_kept = False
        self._budget, self._gpu_budget = budget, gpu_budget
        self._sources = [source]
        self._workers = workers
        self._changed = changed
        self._drivers_idle_limit = drivers_idle_limit
        self._predecessor = predecessor
        self._used_at = 0.0
        self._failures_in_a_row = 0
        self._is_proven = False
        threading.Thread(target=self._supervise, name="model", daemon=True).start()

    @property
    def retired(self) -> bool:
        return self.life.state is RETIRED

    @property
    def shown_state(self) -> ModelState:
        """A dying worker's model counts as FAILED, even before this object's thread notices."""
        replica = self.replica
        return FAILED if replica and replica.worker.exit_reason else self.life.state

    @property
    def counters(self) -> Counters:
        """The totals over all the workers that it has had, as of the latest report."""
        if not (replica := self.replica):
            return replace(
                self.past_counters, states=0, state_bytes=0, gpu_bytes=0, is_asleep=False
            )
        return self.past_counters + replica.worker.report.counters.get(replica.number, Counters())

    @property
    def bursts(self) -> int:
        replica = self.replica
        return replica.worker.report.bursts.get(replica.number, 0) if replica else 0

    @property
    def shared_memory_bytes(self) -> int:
        replica = self.replica
        return replica.worker.report.shared_memory_bytes.get(replica.number, 0) if replica else 0

    @property
    def source(self) -> Source:
        return self._sources[0]

    @property
    def used_at(self) -> float:
        is_running = (replica := self.replica) and replica.worker.report.longest_run_seconds
        return monotonic() if is_running else max(self._used_at, self.counters.called_at)

    @property
    def settled_at(self) -> float:
        """By then those who have waited for it should have had an answer."""
        has_answered = (replica := self.replica) and replica.number in replica.worker.answered
        return self._ready_at + (0.1 if has_answered else 1.0)

    @property
    def may_be_unloaded(self) -> bool:
        """As far as its holders are concerned."""
        return all(hold.idle_limit != math.inf for hold in self.holds.copy())

    @property
    def must_stay(self) -> bool:
        """Whether unloading it would lose something, or is forbidden, as of the latest report."""
        if (replica := self.replica) and replica.number in replica.worker.report.irreplaceable:
            return True
        is_held = any(h.idle_limit == math.inf and not h.is_passing for h in self.holds.copy())
        return is_held or not self._can_come_back()

    def evict(self, eviction: Eviction) -> None:
        """Has it unloaded soon, even if it is busy, unless it has something to lose."""
        with self._changed:
            if self.replica and not self.eviction and self.may_be_unloaded:
                self.eviction, self.evicted_at = eviction, monotonic()
                self._changed.notify_all()

    def add_source(self, source: Source) -> None:
        """Remembers another place with the same content, from which the model can be reloaded."""
        if source.is_kept and not self.source.is_kept:
            self._sources = [source]
        elif not (self.source.is_kept or isinstance(self.source, Upload)):
            others = [known for known in self._sources if known.path != source.path]
            self._sources = [source, *others][:_REMEMBERED_SOURCES]

    def take_content(self, digest: bytes, source: Source) -> None:
        """It is loaded from there from now on."""
        self.key, self._sources = self.key._replace(digest=digest), [source]

    def note_use(self) -> None:
        """Keeps it from being unloaded for a while, or has it loaded again."""
        self._used_at = monotonic()
        if self.life.state is UNLOADED:
            self.life.move(WAKE)
            self._changed.notify_all()

    def _supervise(self) -> None:
        is_second_try = False
        while self._wait_until_due():
            number, worker, is_idle = next(_numbers), None, False
            predecessor, self._predecessor = self._predecessor, None
            self.loading_since = monotonic()
            try:
                if not (predecessor and predecessor.is_update):
                    self._budget.admit(self)
                worker = self.worker = self._acquire_worker(predecessor)
                worker.output.names[number] = self.log_names
                source, content = self._find_content()
                interface = self._load(worker, number, content, predecessor)
                predecessor = None  # Or each version would keep all those before it.
                if interface:
                    source.expect(self.key.digest)  # It may have changed under the engine.
                    replica = Replica(self, worker, number, interface, source, content.file)
                    self._budget.check_fit(self)
                    self._gpu_budget.check_fit(self)
                    self._make_ready(replica)
                    self._budget.finish(self)
                    is_idle = self._serve(replica)
            except Exception as exception:
                if worker:
                    worker.output.flush()
                error, is_loading = errors.from_exception(exception), self.life.state is LOADING
                is_second_try = (
                    is_loading and not is_second_try and self._gpu_budget.make_way(error)
                )
                if not is_second_try:
                    self._fail(error, worker, number)
                del error
            if worker:
                self._workers.release(worker, number, may_reuse=not is_idle)
            self._budget.finish(self)
        with self._changed:  # Or only a collection would free the replica and this model.
            self.past_counters, self.replica, self.error = self.counters, None, None

    def _acquire_worker(self, predecessor: Predecessor | None) -> WorkerProcess:
        workers, source = self._workers, self.object_source
        if not source:
            beside = predecessor.replica.worker if predecessor and predecessor.is_update else None
            return workers.acquire(self.key.device, beside)
        source.expect(self.key.digest)
        return workers.start_for_object(source.host(self.key.options.threads, workers.cores))

    def _wait_until_due(self) -> bool:
        """Returns False if the model is retired before it is due to be loaded."""
        with self._changed:
            while self.life.state in (FAILED, UNLOADED):
                if self.life.state is UNLOADED or not self.holds:
                    self._changed.wait()
                elif self.retry_at <= monotonic():
                    self.life.move(RETRY)
                else:
                    self._changed.wait(self.retry_at - monotonic())
            return self.life.state is LOADING

    def _find_content(self) -> tuple[Source, Content]:
        *others, oldest = self._sources
        for source in others:
            try:
                return source, source.expect(self.key.digest)
            except Error:
                continue
        return oldest, oldest.expect(self.key.digest)

    def _load(
        self, worker: WorkerProcess, number: int, content: Content, predecessor: Predecessor | None
    ) -> Interface | None:
        """The model's interface, or None if its last holder left before it was ready."""
        _, device, options, data = self.key
        options = replace(options, data_path=data.path) if data else options
        old = predecessor.replica if predecessor else None
        is_beside = old and old.worker is worker
        sharers = self._workers.models_on_cpu(old.worker if old and not is_beside else None)
        earlier = old.number if old and is_beside and predecessor and predecessor.is_update else 0
        self._log.debug("loading %r on %s in worker %d", self.name, device.name, worker.pid)
        command = control.LoadModel(
            number, content.file, device.name, options, sharers, content.weights, earlier
        )
        with self._changed:
            worker.loads_under_way += 1
            future = worker.submit(command)

            def on_done(_: object) -> None:
                with self._changed:
                    worker.loads_under_way -= 1
                    self._changed.notify_all()
                if self.retired:  # A shared worker went on loading for nobody.
                    worker.post(control.Unload(number))

            future.add_done_callback(on_done)
        began = reminded_at = monotonic()
        while not (future.done() or self.retired):
            pause = self._budget.watch(self)
            with self._changed:
                self._changed.wait_for(lambda: future.done() or self.retired, pause)
            if monotonic() - reminded_at > _REMINDER_SECONDS:
                reminded_at = monotonic()
                self._log.info("%r is still loading, after %.0f s", self.name, reminded_at - began)
        if not future.done():
            return None
        try:
            interface: Interface = future.result()
        except DeadObjectError as error:
            message = f"{error} while it loaded {content.file.label}"
            raise DeadObjectError(message, was_running=True) from None
        return interface

    def _make_ready(self, replica: Replica) -> None:
        """An object first gets the states of its updates, including any that come meanwhile."""
        source, loaded = self.object_source, set[StateFile]()
        while True:
            with self._changed:
                files = source.states.files if source else []
                if self.retired:
                    return
                if not (missing := [file for file in files if file not in loaded]):
                    level = logging.INFO if self.interface is None or self.error else logging.DEBUG
                    self._log.log(level, "%r is ready in worker %d", self.name, replica.worker.pid)
                    self.life.move(LOADED)
                    if source:
                        source.is_built = True
                    self.replica, self.interface = replica, replica.interface
                    self._used_at = self._ready_at = monotonic()
                    self.eviction, self.remark = None, ""
                    self._changed.notify_all()
                    return
            replica.worker.call(control.LoadState(replica.number, missing[0].path), None)
            loaded.add(missing[0])

    def _serve(self, replica: Replica) -> bool:
        """Returns True once the model is unloaded, and False once it is retired."""
        worker, checked_at, self._cannot_be_kept = replica.worker, monotonic(), False
        while True:
            with self._changed:
                if self.retired:
                    return False
                if worker.exited.is_set():
                    raise DeadObjectError(worker.exit_reason)
                limit = -math.inf if self.eviction else self._idle_limit()
                needs_copy = limit != math.inf and not (self.source.is_kept or self._cannot_be_kept)
                least, most = _IDLE_CHECK_SECONDS
                due = max(self._used_at, self.counters.called_at) + limit
                due = (
                    due
                    if self.eviction
                    else max(due, checked_at + min(max(least, limit / 4), most))
                )
                if not needs_copy and due > monotonic():
                    self._changed.wait(None if due == math.inf else due - monotonic())
                    continue
                self.is_unloading = not needs_copy
            if needs_copy:
                self._keep_content()
            elif self._unload(replica, limit):
                return True
            checked_at = monotonic()

    def _can_come_back(self) -> bool:
        source = self.object_source
        return not (source.reads.changed_file() if source else self._cannot_be_kept)

    def _idle_limit(self) -> float:
        limits = (hold.idle_limit for hold in self.holds)
        drivers = self._drivers_idle_limit()
        return max((drivers if limit is None else limit for limit in limits), default=math.inf)

    def _keep_content(self) -> None:
        """A model may be unloaded only if it can come back whatever happens to its file."""
        try:
            (kept := snapshot(self._find_content()[0])).expect(self.key.digest)
        except Error as error:
            self._log.warning("%r stays loaded while it is idle: %r", self.name, str(error))
            self._cannot_be_kept = True
            return
        with self._changed:
            self.add_source(kept)

    def _unload(self, replica: Replica, limit: float) -> bool:
        """If it has had no call for `limit` seconds, and has nothing to lose."""
        is_idle, worker = False, replica.worker
        with suppress(Error):  # The caller learns of a death from the worker.
            command = control.DismissIfIdle(replica.number, monotonic() - limit)
            is_idle = self._can_come_back() and worker.call(command, None)
            worker.call(control.Ping(), None)
        with self._changed:
            eviction, self.eviction, self.is_unloading = self.eviction, None, False
            self._changed.notify_all()
            if not is_idle or self.retired:
                self._ready_at = monotonic()  # So that it is not asked again at once.
                return False
            if eviction:
                self._log.info("%r is unloaded, since %s", self.name, eviction.reason)
            else:
                self._log.info("%r has been idle for %g s, and is unloaded", self.name, limit)
            self.life.move(UNLOAD)
            worker.is_ending |= self._workers.models_in(worker) == 1
            self.past_counters, self.replica, self.worker = self.counters, None, None
            if eviction and eviction.is_for_a_new_worker:
                self.size = 0
                self.note_use()
            return True

    def _fail(self, error: Error, worker: WorkerProcess | None, number: int) -> None:
        with self._changed:
            if self.retired:
                return
            did_load, calls = self.life.state is READY, ""
            self.life.move(FAIL)
            if worker:
                self.past_counters += worker.report.counters.get(number, Counters())
                own = [call for call in worker.last_calls if call.model == number]
                calls = describe_calls(own, None if self.object_source else self.interface)
                if number in worker.answered:
                    self._is_proven, self._failures_in_a_row = True, 0
                if (alone := worker.running_alone) and alone.model == number:
                    self._is_proven = True
                    self.crashes.record(alone.client, monotonic())
                    error = DeadObjectError(f"{error}, under a call of client {alone.client}")
            self._failures_in_a_row += 1
            self.failed_loads += not did_load
            self.restarts += isinstance(error, DeadObjectError)
            self.retry_at = monotonic() + backoff.delay(
                self._failures_in_a_row,
                did_load=did_load,
                is_proven=self._is_proven,
            )
            self.error, self.replica, self.worker = error.with_traceback(None), None, None
            self._changed.notify_all()
            if not self._workers.closed:
                self._log.warning("%r failed: %r%s", self.name, str(error), calls)
