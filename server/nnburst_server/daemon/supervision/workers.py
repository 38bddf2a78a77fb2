"""Which worker gets a model, and whether a spare one is kept."""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from time import monotonic
from typing import Any

from nnburst_shared.contract.errors import DeadObjectError, Error
from nnburst_shared.contract.types import DeviceType
from nnburst_shared.system import memfd
from nnburst_shared.system.clock import deadline_after

from ... import control
from ...backends import DeviceInfo
from ...contexts import Capabilities
from .hangs import HangLimit
from .launcher import Launcher, ObjectHost
from .logs import Logs
from .process_memory import OutOfMemoryKills
from .worker_process import WorkerProcess

_UNLOAD_SECONDS = 1.0
_REPORT_SECONDS = 0.5
_SURPLUS_SECONDS = 1.0
# A forked worker takes a tenth of this, unless another package's backend imports a lot.
_SLOW_START_CPU_SECONDS = 0.1
_NOT_NEEDED = "the worker was no longer needed"


class Workers:
    def __init__(
        self,
        socket_prefix: str,
        threads: int,
        launcher: Launcher,
        logs: Logs,
        on_exit: Callable[[], None],
    ) -> None:
        self._launcher = launcher
        self._logs = logs
        self.socket_prefix = socket_prefix
        self._socket_paths = (f"{socket_prefix}-worker{n}" for n in itertools.count())
        self._threads = threads
        self.cores = threads or len(os.sched_getaffinity(0))
        self._demand_table = memfd.create("nnburst-demand")
        memfd.fix_size(self._demand_table, control.DEMAND_TABLE_BYTES)
        self._on_exit = on_exit
        self._memory_kills = OutOfMemoryKills()
        self._lock = threading.Lock()
        self._all: list[WorkerProcess] = []
        self._models: Counter[WorkerProcess] = Counter()
        self._of_gpu: dict[str, WorkerProcess] = {}
        self._prober: WorkerProcess | None = None
        self._acquired_at = 0.0
        self._starts_are_slow = False
        self.closed = False
        self.first_started = self._start().started

    def models_on_cpu(self, leaving: WorkerProcess | None) -> int:
        with self._lock:
            return max(1, len(self._models.keys() - self._of_gpu.values() - {leaving}))

    def models_in(self, worker: WorkerProcess) -> int:
        return self._models[worker]

    def by_pid(self) -> dict[int, WorkerProcess]:
        return {worker.pid: worker for worker in self._all.copy() if worker.pid}

    def ending(self) -> list[WorkerProcess]:
        """Those that are about to give their memory back."""
        return [w for w in self._all if w.is_ending and not w.exited.is_set()]

    def probe(self) -> Future[dict[str, Capabilities]]:
        """Probes the devices in a worker that is then discarded, since it loads every runtime."""
        with self._lock:
            worker = self._start()
            self._prober = worker
        worker.loads_under_way += 1
        answer = worker.submit(control.Probe())
        answer.add_done_callback(lambda _: worker.kill(_NOT_NEEDED))
        return answer

    def acquire(self, device: DeviceInfo, beside: WorkerProcess | None = None) -> WorkerProcess:
        """A worker for one more model: `beside`, that of its GPU, or one to itself."""
        with self._lock:
            if self.closed:
                raise DeadObjectError("the driver is stopping")
            worker = beside or self._of_gpu.get(device.name)
            if not worker or worker.exit_reason or not self._models[worker]:
                worker = next(iter(self._spares()), None) or self._start()
                self._of_gpu = {name: w for name, w in self._of_gpu.items() if w is not worker}
                if device.type == DeviceType.GPU:
                    self._of_gpu[device.name] = worker
            self._models[worker] += 1
            worker.has_served, self._acquired_at = True, monotonic()
            if self._starts_are_slow and not self._spares():
                with suppress(RuntimeError):  # No thread can start, and a spare can wait.
                    self._start()
            return worker

    def start_for_object(self, host: ObjectHost) -> WorkerProcess:
        """A new worker, since an object needs its own variables and leaves its imports behind."""
        with self._lock:
            if self.closed:
                raise DeadObjectError("the driver is stopping")
            self._models[worker := self._start(host)] += 1
            return worker

    def consult(self, device: DeviceInfo, command: control.Command, deadline: int | None) -> Any:
        """Asks a worker of the device something that needs no loaded model."""
        worker = self.acquire(device)
        try:
            return worker.call(command, deadline)
        finally:
            self.release(worker, 0)

    def release(self, worker: WorkerProcess, model: int, may_reuse: bool = True) -> None:
        """Unloads a model. A worker that is left empty becomes a spare if it is healthy."""
        worker.awaited.discard(model)
        if worker.is_for_object:
            return self._release_object(worker, model)
        is_healthy = False
        if not worker.loads_under_way or self._models[worker] > 1:
            try:
                worker.call(control.Unload(model), deadline_after(_UNLOAD_SECONDS))
                is_healthy = True
            except Error:
                pass
        worker.output.flush()  # It may get another model.
        worker.output.names.pop(model, None)
        with self._lock:
            worker.answered.discard(model)
            self._models -= Counter([worker])
            worker.is_ending = bool(worker.exit_reason)  # It may have got another model.
            if not (may_reuse and is_healthy) and not self._models[worker]:
                worker.kill(_NOT_NEEDED)
        return None

    def tick(self, elapsed: float, limit: HangLimit, expects_a_load: bool) -> None:
        """`expects_a_load` means that a call may need an unloaded model at any time."""
        self._memory_kills.look()
        self._launcher.collect_orphans()
        with self._lock:
            self._all = [worker for worker in self._all if not worker.exited.is_set()]
            for worker in self._all:
                # Nobody ever gives a probe up, so one that only waits would never end.
                is_hard = limit.is_hard or worker is self._prober
                worker.check_health(elapsed, limit._replace(is_hard=is_hard))
            self._adjust_spares(needs_one=expects_a_load or self._starts_are_slow)

    def refresh_reports(self) -> None:
        with self._lock:
            pings = [worker.submit(control.Ping()) for worker in self._models]
        wait(pings, _REPORT_SECONDS)

    def drain(self) -> None:
        """Has every worker exit once it has answered the calls posted to it."""
        with self._lock:
            self.closed = True
            for worker in self._all:
                if worker.is_destroying:  # It exits when that is done.
                    continue
                if not self._models[worker] or self._models[worker] == worker.loads_under_way:
                    worker.kill(_NOT_NEEDED)
                else:
                    worker.post(control.Drain())

    def join(self, timeout: float | None = None) -> bool:
        return all(worker.exited.wait(timeout) for worker in self._all)

    def kill_all(self) -> None:
        with self._lock:
            self.closed = True
            for worker in self._all:
                worker.kill("the driver stopped")
        self._launcher.close()

    def _release_object(self, worker: WorkerProcess, model: int) -> None:
        """Nobody waits for its destructor, which may take as long as an abandoned call."""
        with self._lock:
            self._models -= Counter([worker])
            if worker.loads_under_way or not worker.started.done():
                return worker.kill(_NOT_NEEDED)
            worker.is_ending = worker.is_destroying = True
            unloading = worker.submit(control.Unload(model))
            return unloading.add_done_callback(lambda _: worker.kill(_NOT_NEEDED))

    def _adjust_spares(self, needs_one: bool) -> None:
        """Even if none is needed, a spare is worth its memory once it has imported an engine."""
        spares = self._spares()
        if needs_one and not spares and not self.closed:
            self._start()
        # While models come and go, a surplus worker is soon needed.
        is_quiet = monotonic() - self._acquired_at > _SURPLUS_SECONDS
        for place, spare in enumerate(spares if is_quiet else ()):
            if place or (spare.started.done() and not (spare.has_served or needs_one)):
                spare.kill(_NOT_NEEDED)

    def _note_start(self, started: Future[control.Started]) -> None:
        if not started.exception():
            self._starts_are_slow = started.result().cpu_seconds > _SLOW_START_CPU_SECONDS

    def _spares(self) -> list[WorkerProcess]:
        """The warmest comes first."""
        usable = (w for w in self._all if not (w.exit_reason or w.is_for_object))
        free = [w for w in usable if not (self._models[w] or w is self._prober)]
        return sorted(free, key=lambda worker: (not worker.has_served, not worker.started.done()))

    def _start(self, host: ObjectHost | None = None) -> WorkerProcess:
        given = next(self._socket_paths), self._threads, self._demand_table, self._on_exit
        has_company = any(not (w.is_for_object or w.exit_reason) for w in self._models)
        worker = WorkerProcess(
            *given, self._logs, self._memory_kills, self._launcher, has_company, host
        )
        if not worker.is_for_object:
            worker.started.add_done_callback(self._note_start)
        self._all.append(worker)
        return worker
