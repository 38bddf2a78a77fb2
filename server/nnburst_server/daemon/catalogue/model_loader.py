"""Keeps one model loaded for as long as anyone holds it."""

import itertools
import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import monotonic

from nnburst_shared.contract import errors
from nnburst_shared.contract.errors import DeadObjectError, Error
from nnburst_shared.contract.types import Interface

from ... import control
from ...statistics.counters import Counters
from ..supervision.worker_process import WorkerProcess
from ..supervision.workers import Workers
from . import backoff
from .budget import MemoryBudget
from .crash_report import describe_calls
from .gpu_budget import GpuBudget
from .loaded_model import LoadedModel, Predecessor, Replica
from .model_states import (
    FAIL,
    FAILED,
    LOADED,
    LOADING,
    READY,
    RETRY,
    UNLOAD,
    UNLOADED,
)
from .object_states import StateFile
from .snapshots import snapshot
from .sources import Content, Source

_REMINDER_SECONDS = 5.0
_IDLE_CHECK_SECONDS = 0.1, 5.0
"""The least and the most between two attempts to unload a model."""
_numbers = itertools.count(1)


class ModelLoader:
    """Its thread loads the model, unloads it, and loads it again when its worker dies."""

    def __init__(
        self,
        model: LoadedModel,
        workers: Workers,
        changed: threading.Condition,
        drivers_idle_limit: Callable[[], float],
        budget: MemoryBudget,
        gpu_budget: GpuBudget,
        predecessor: Predecessor | None,
    ) -> None:
        self._model, self._workers, self._changed = model, workers, changed
        self._drivers_idle_limit = drivers_idle_limit
        self._budget, self._gpu_budget = budget, gpu_budget
        self._predecessor = predecessor
        self._log = logging.LoggerAdapter(logging.getLogger(__name__), {"models": model.log_names})
        self._failures_in_a_row = 0
        self._is_proven = False

    def start(self) -> None:
        threading.Thread(target=self._supervise, name="model", daemon=True).start()

    def _supervise(self) -> None:
        model = self._model
        is_second_try = False
        while self._wait_until_due():
            number, worker, is_idle = next(_numbers), None, False
            predecessor, self._predecessor = self._predecessor, None
            model.loading_since = monotonic()
            try:
                if not (predecessor and predecessor.is_update):
                    self._budget.admit(model)
                worker = model.worker = self._acquire_worker(predecessor)
                worker.output.names[number] = model.log_names
                source, content = self._find_content()
                interface = self._load(worker, number, content, predecessor)
                predecessor = None  # Or each version would keep all those before it.
                if interface:
                    source.expect(model.key.digest)  # It may have changed under the engine.
                    replica = Replica(model, worker, number, interface, source, content.file)
                    self._budget.check_fit(model)
                    self._gpu_budget.check_fit(model)
                    self._make_ready(replica)
                    self._budget.finish(model)
                    is_idle = self._serve(replica)
            except Exception as exception:
                if worker:
                    worker.output.flush()
                error, is_loading = errors.from_exception(exception), model.life.state is LOADING
                is_second_try = (
                    is_loading and not is_second_try and self._gpu_budget.make_way(error)
                )
                if not is_second_try:
                    self._fail(error, worker, number)
                del error
            if worker:
                self._workers.release(worker, number, may_reuse=not is_idle)
            self._budget.finish(model)
        with self._changed:  # Or only a collection would free the replica and this model.
            model.past_counters, model.replica, model.error = model.counters, None, None

    def _acquire_worker(self, predecessor: Predecessor | None) -> WorkerProcess:
        model = self._model
        workers, source = self._workers, model.object_source
        if not source:
            beside = predecessor.replica.worker if predecessor and predecessor.is_update else None
            return workers.acquire(model.key.device, beside)
        source.expect(model.key.digest)
        return workers.start_for_object(source.host(model.key.options.threads, workers.cores))

    def _wait_until_due(self) -> bool:
        """Returns False if the model is retired before it is due to be loaded."""
        model = self._model
        with self._changed:
            while model.life.state in (FAILED, UNLOADED):
                if model.life.state is UNLOADED or not model.holds:
                    self._changed.wait()
                elif model.retry_at <= monotonic():
                    model.life.move(RETRY)
                else:
                    self._changed.wait(model.retry_at - monotonic())
            return model.life.state is LOADING

    def _find_content(self) -> tuple[Source, Content]:
        model = self._model
        *others, oldest = model.sources
        for source in others:
            try:
                return source, source.expect(model.key.digest)
            except Error:
                continue
        return oldest, oldest.expect(model.key.digest)

    def _load(
        self, worker: WorkerProcess, number: int, content: Content, predecessor: Predecessor | None
    ) -> Interface | None:
        """The model's interface, or None if its last holder left before it was ready."""
        model = self._model
        _, device, options, data = model.key
        options = replace(options, data_path=data.path) if data else options
        old = predecessor.replica if predecessor else None
        is_beside = old and old.worker is worker
        sharers = self._workers.models_on_cpu(old.worker if old and not is_beside else None)
        earlier = old.number if old and is_beside and predecessor and predecessor.is_update else 0
        self._log.debug("loading %r on %s in worker %d", model.name, device.name, worker.pid)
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
                if model.retired:  # A shared worker went on loading for nobody.
                    worker.post(control.Unload(number))

            future.add_done_callback(on_done)
        began = reminded_at = monotonic()
        while not (future.done() or model.retired):
            pause = self._budget.watch(model)
            with self._changed:
                self._changed.wait_for(lambda: future.done() or model.retired, pause)
            if monotonic() - reminded_at > _REMINDER_SECONDS:
                reminded_at = monotonic()
                self._log.info("%r is still loading, after %.0f s", model.name, reminded_at - began)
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
        model = self._model
        source, loaded = model.object_source, set[StateFile]()
        while True:
            with self._changed:
                files = source.states.files if source else []
                if model.retired:
                    return
                if not (missing := [file for file in files if file not in loaded]):
                    level = (
                        logging.INFO if model.interface is None or model.error else logging.DEBUG
                    )
                    self._log.log(level, "%r is ready in worker %d", model.name, replica.worker.pid)
                    model.life.move(LOADED)
                    if source:
                        source.is_built = True
                    model.replica, model.interface = replica, replica.interface
                    model.wanted_at = model.ready_at = monotonic()
                    model.eviction, model.remark = None, ""
                    self._changed.notify_all()
                    return
            replica.worker.call(control.LoadState(replica.number, missing[0].path), None)
            loaded.add(missing[0])

    def _serve(self, replica: Replica) -> bool:
        """Returns True once the model is unloaded, and False once it is retired."""
        model = self._model
        worker, checked_at, model.cannot_be_kept = replica.worker, monotonic(), False
        while True:
            with self._changed:
                if model.retired:
                    return False
                if worker.exited.is_set():
                    raise DeadObjectError(worker.exit_reason)
                limit = -math.inf if model.eviction else self._idle_limit()
                needs_copy = limit != math.inf and not (
                    model.source.is_kept or model.cannot_be_kept
                )
                least, most = _IDLE_CHECK_SECONDS
                due = max(model.wanted_at, model.counters.called_at) + limit
                due = (
                    due
                    if model.eviction
                    else max(due, checked_at + min(max(least, limit / 4), most))
                )
                if not needs_copy and due > monotonic():
                    self._changed.wait(None if due == math.inf else due - monotonic())
                    continue
                model.is_unloading = not needs_copy
            if needs_copy:
                self._keep_content()
            elif self._unload(replica, limit):
                return True
            checked_at = monotonic()

    def _idle_limit(self) -> float:
        limits = (hold.idle_limit for hold in self._model.holds)
        drivers = self._drivers_idle_limit()
        return max((drivers if limit is None else limit for limit in limits), default=math.inf)

    def _keep_content(self) -> None:
        """A model may be unloaded only if it can come back whatever happens to its file."""
        model = self._model
        try:
            (kept := snapshot(self._find_content()[0])).expect(model.key.digest)
        except Error as error:
            self._log.warning("%r stays loaded while it is idle: %r", model.name, str(error))
            model.cannot_be_kept = True
            return
        with self._changed:
            model.add_source(kept)

    def _unload(self, replica: Replica, limit: float) -> bool:
        """If it has had no call for `limit` seconds, and has nothing to lose."""
        model = self._model
        is_idle, worker = False, replica.worker
        with suppress(Error):  # The caller learns of a death from the worker.
            command = control.DismissIfIdle(replica.number, monotonic() - limit)
            is_idle = model.can_come_back() and worker.call(command, None)
            worker.call(control.Ping(), None)
        with self._changed:
            eviction, model.eviction, model.is_unloading = model.eviction, None, False
            self._changed.notify_all()
            if not is_idle or model.retired:
                model.ready_at = monotonic()  # So that it is not asked again at once.
                return False
            if eviction:
                self._log.info("%r is unloaded, since %s", model.name, eviction.reason)
            else:
                self._log.info("%r has been idle for %g s, and is unloaded", model.name, limit)
            model.life.move(UNLOAD)
            worker.is_ending |= self._workers.models_in(worker) == 1
            model.past_counters, model.replica, model.worker = model.counters, None, None
            if eviction and eviction.is_for_a_new_worker:
                model.size = 0
                model.note_use()
            return True

    def _fail(self, error: Error, worker: WorkerProcess | None, number: int) -> None:
        model = self._model
        with self._changed:
            if model.retired:
                return
            did_load, calls = model.life.state is READY, ""
            model.life.move(FAIL)
            if worker:
                model.past_counters += worker.report.counters.get(number, Counters())
                own = [call for call in worker.last_calls if call.model == number]
                calls = describe_calls(own, None if model.object_source else model.interface)
                if number in worker.answered:
                    self._is_proven, self._failures_in_a_row = True, 0
                if (alone := worker.running_alone) and alone.model == number:
                    self._is_proven = True
                    model.crashes.record(alone.client, monotonic())
                    error = DeadObjectError(f"{error}, under a call of client {alone.client}")
            self._failures_in_a_row += 1
            model.failed_loads += not did_load
            model.restarts += isinstance(error, DeadObjectError)
            model.retry_at = monotonic() + backoff.delay(
                self._failures_in_a_row,
                did_load=did_load,
                is_proven=self._is_proven,
            )
            model.error, model.replica, model.worker = error.with_traceback(None), None, None
            self._changed.notify_all()
            if not self._workers.closed:
                self._log.warning("%r failed: %r%s", model.name, str(error), calls)
