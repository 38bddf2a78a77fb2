"""Keeps one model loaded for as long as anyone holds it."""

import itertools
import logging
import threading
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
from .sources import Content, Source, Upload

_REMEMBERED_SOURCES = 8
_REMINDER_SECONDS = 5.0
_numbers = itertools.count(1)
_log = logging.getLogger(__name__)


class ModelKey(NamedTuple):
    digest: bytes
    device: DeviceInfo
    options: PrepareOptions


class Replica(NamedTuple):
    """A model in one worker. It dies with that worker."""

    model: "LoadedModel"
    worker: WorkerProcess
    number: int
    interface: Interface
    source: Source
    file: ModelFile


class LoadedModel:
    """A thread loads it, waits for its worker's death, and loads it again.

    `changed` guards every attribute.
    """

    def __init__(
        self, key: ModelKey, source: Source, workers: Workers, changed: threading.Condition
    ) -> None:
        self.key = key
        self.name = source.name
        self.holders = 0
        self.retired = False
        self.replica: Replica | None = None
        self.worker: WorkerProcess | None = None
        self.error: Error | None = None
        """The last failure."""
        self.has_loaded = False
        self.failed_loads = 0
        self.restarts = 0
        self.retry_at: float | None = None
        """Set while it waits after a failure."""
        self.past_counters = Counters()
        self._sources = [source]
        self._workers = workers
        self._changed = changed
        self._failures_in_a_row = 0
        self._has_ever_answered = False
        threading.Thread(target=self._supervise, name="model", daemon=True).start()

    @property
    def state(self) -> str:
        if self.replica:
            return "failed" if self.replica.worker.exit_reason else "ready"
        return "loading" if self.retry_at is None else "failed"

    @property
    def counters(self) -> Counters:
        """Over all its workers, as of the latest report."""
        if not (replica := self.replica):
            return self.past_counters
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
        """Any place with the same content will do for a reload."""
        if not isinstance(self._sources[0], Upload):  # Which can never change or go.
            others = [known for known in self._sources if known.path != source.path]
            self._sources = [source, *others][:_REMEMBERED_SOURCES]

    def _supervise(self) -> None:
        while self._await_turn():
            number, worker = next(_numbers), None
            try:
                source, content = self._find_content()
                worker = self.worker = self._workers.acquire(self.key.device)
                if interface := self._load(worker, number, content):
                    source.expect(self.key.digest)  # It may have changed under the engine.
                    self._serve(Replica(self, worker, number, interface, source, content.file))
            except Exception as exception:
                self._fail(errors.from_exception(exception), worker, number)
            if worker:
                self._workers.release(worker, number)

    def _await_turn(self) -> bool:
        with self._changed:
            while not self.retired:
                left = (self.retry_at or 0.0) - monotonic()
                if self.holders and left <= 0:
                    self.retry_at = None
                    return True
                self._changed.wait(left if self.holders else None)
            return False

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
        _, device, options = self.key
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
        _log.info("%r is ready in worker %d", self.name, replica.worker.pid)
        with self._changed:
            self.replica, self.has_loaded = replica, True
            self._changed.notify_all()
            self._changed.wait_for(lambda: replica.worker.exited.is_set() or self.retired)
            if not self.retired:
                raise DeadObjectError(replica.worker.exit_reason)

    def _fail(self, error: Error, worker: WorkerProcess | None, number: int) -> None:
        with self._changed:
            did_load = self.replica is not None
            if worker:
                self.past_counters += worker.report.counters.get(number, Counters())
                if number in worker.answered:
                    self._has_ever_answered, self._failures_in_a_row = True, 0
            self._failures_in_a_row += 1
            self.failed_loads += not did_load
            self.restarts += isinstance(error, DeadObjectError)
            self.retry_at = monotonic() + backoff.delay(
                self._failures_in_a_row,
                did_load=did_load,
                has_ever_answered=self._has_ever_answered,
            )
            self.error, self.replica, self.worker = error.with_traceback(None), None, None
            self._changed.notify_all()
            if not self.retired and not self._workers.closed:
                _log.warning("%r failed: %r", self.name, str(error))
