"""Keeps one model loaded for as long as anyone holds it."""

import itertools
import logging
import threading
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from nnburst_shared.contract import errors
from nnburst_shared.contract.errors import DeadObjectError, Error
from nnburst_shared.contract.types import Interface, PrepareOptions

from ... import control
from ...backends import DeviceInfo, ModelFile
from ...counters import Counters
from ..supervision.worker_process import WorkerProcess
from ..supervision.workers import Workers
from . import backoff
from .crash_history import CrashHistory
from .model_states import (
    FAIL,
    FAILED,
    LOADED,
    LOADING,
    READY,
    RETIRED,
    RETRY,
    ModelLife,
    ModelState,
)
from .object_sources import ObjectSource
from .sources import Content, Source, StoredBytes, Upload

_REMEMBERED_SOURCES = 8
_REMINDER_SECONDS = 5.0
_numbers = itertools.count(1)
_log = logging.getLogger(__name__)


class ModelKey(NamedTuple):
    digest: bytes
    device: DeviceInfo
    options: PrepareOptions
    option_data: StoredBytes | None = None


class Replica(NamedTuple):
    """A model in one worker. It dies with that worker."""

    model: "LoadedModel"
    worker: WorkerProcess
    number: int
    interface: Interface
    source: Source
    file: ModelFile


class LoadedModel:
    """A model in the catalogue. Its thread loads it, and loads it again when its worker dies.

    `changed` guards every attribute.
    """

    def __init__(
        self, key: ModelKey, source: Source, workers: Workers, changed: threading.Condition
    ) -> None:
        self.key = key
        self.name = source.name
        self.object_source = source if isinstance(source, ObjectSource) else None
        self.holders = 0
        self.life = ModelLife()
        self.crashes = CrashHistory()
        self.replica: Replica | None = None
        self.worker: WorkerProcess | None = None
        self.error: Error | None = None
        """The last failure."""
        self.has_loaded = False
        self.failed_loads = 0
        self.restarts = 0
        self.retry_at = 0.0
        """When a FAILED model is next loaded."""
        self.past_counters = Counters()
        self._sources = [source]
        self._workers = workers
        self._changed = changed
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
            return replace(self.past_counters, streams=0, state_bytes=0)
        return self.past_counters + replica.worker.report.counters.get(replica.number, Counters())

    @property
    def bursts(self) -> int:
        replica = self.replica
        return replica.worker.report.bursts.get(replica.number, 0) if replica else 0

    @property
    def shared_memory_bytes(self) -> int:
        replica = self.replica
        return replica.worker.report.shared_memory_bytes.get(replica.number, 0) if replica else 0

    def add_source(self, source: Source) -> None:
        """Remembers another place with the same content, from which the model can be reloaded."""
        if not isinstance(self._sources[0], Upload | ObjectSource):  # Those never change or go.
            others = [known for known in self._sources if known.path != source.path]
            self._sources = [source, *others][:_REMEMBERED_SOURCES]

    def _supervise(self) -> None:
        while self._wait_until_due():
            number, worker = next(_numbers), None
            try:
                source, content = self._find_content()
                worker = self.worker = self._acquire_worker()
                if interface := self._load(worker, number, content):
                    source.expect(self.key.digest)  # It may have changed under the engine.
                    self._serve(Replica(self, worker, number, interface, source, content.file))
            except Exception as exception:
                self._fail(errors.from_exception(exception), worker, number)
            if worker:
                self._workers.release(worker, number)

    def _acquire_worker(self) -> WorkerProcess:
        workers, source = self._workers, self.object_source
        if not source:
            return workers.acquire(self.key.device)
        return workers.start_for_object(source.environment(self.key.options.threads, workers.cores))

    def _wait_until_due(self) -> bool:
        """Returns False if the model is retired before it is due to be loaded."""
        with self._changed:
            while self.life.state is FAILED:
                if self.holders and (self.retry_at <= monotonic()):
                    self.life.move(RETRY)
                else:
                    self._changed.wait(self.retry_at - monotonic() if self.holders else None)
            return self.life.state is LOADING

    def _find_content(self) -> tuple[Source, Content]:
        *others, oldest = self._sources
        for source in others:
            try:
                return source, source.expect(self.key.digest)
            except Error:
                continue
        return oldest, oldest.expect(self.key.digest)

    def _load(self, worker: WorkerProcess, number: int, content: Content) -> Interface | None:
        """The model's interface, or None if its last holder left before it was ready."""
        _, device, options, data = self.key
        options = replace(options, data_path=data.path) if data else options
        sharers = self._workers.models_on_cpu
        _log.debug("loading %r on %s in worker %d", self.name, device.name, worker.pid)
        command = control.Load(number, content.file, device.name, options, sharers)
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
            began = monotonic()
            while not self._changed.wait_for(
                lambda: future.done() or self.retired, _REMINDER_SECONDS
            ):
                _log.info("%r is still loading, after %.0f s", self.name, monotonic() - began)
        if not future.done():
            return None
        try:
            interface: Interface = future.result()
        except DeadObjectError as error:
            message = f"{error} while it loaded {content.file.label}"
            raise DeadObjectError(message, was_running=True) from None
        return interface

    def _serve(self, replica: Replica) -> None:
        with self._changed:
            if self.retired:
                return
            _log.info("%r is ready in worker %d", self.name, replica.worker.pid)
            self.life.move(LOADED)
            self.replica, self.has_loaded = replica, True
            self._changed.notify_all()
            self._changed.wait_for(lambda: replica.worker.exited.is_set() or self.retired)
            if not self.retired:
                raise DeadObjectError(replica.worker.exit_reason)

    def _fail(self, error: Error, worker: WorkerProcess | None, number: int) -> None:
        with self._changed:
            if self.retired:
                return
            did_load = self.life.state is READY
            self.life.move(FAIL)
            if worker:
                self.past_counters += worker.report.counters.get(number, Counters())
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
                _log.warning("%r failed: %r", self.name, str(error))
