"""One worker, as the daemon sees it."""

import itertools
import logging
import os
import queue
import signal
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any

from nnburst_shared.contract.errors import (
    DeadObjectError,
    Error,
    MissedDeadlineError,
    from_exception,
)
from nnburst_shared.objects.reads import Record
from nnburst_shared.system.clock import seconds_left
from nnburst_shared.system.lockfile import remove

from ... import control
from ...control import running_calls
from ...system import processes
from .hangs import HangJudge, HangLimit, Signs
from .launcher import Child, Launcher, ObjectHost
from .logs import Logs
from .process_memory import MemoryMeter, OutOfMemoryKills
from .worker_output import WorkerOutput

_IDLE_PING_SECONDS = 5.0
_log = logging.getLogger(__name__)


class WorkerProcess:
    """Its own threads read and write the pipe, so a stuck worker blocks only callers of `call`."""

    def __init__(
        self,
        socket_path: str,
        threads: int,
        demand_table: int,
        on_exit: Callable[[], None],
        logs: Logs,
        memory_kills: OutOfMemoryKills,
        launcher: Launcher,
        is_one_of_several: bool,
        host: ObjectHost | None = None,
    ) -> None:
        """With a `host` it is for one Python object, and never for another model."""
        self.is_for_object = host is not None
        self._host = host
        self.socket_path = socket_path
        self._launcher = launcher
        self._is_one_of_several = is_one_of_several
        self.pid = 0
        self.memory = MemoryMeter()
        self.output = WorkerOutput(logs)
        self.started: Future[control.Started] = Future()
        self.exited = threading.Event()
        self.exit_reason = ""
        """Why the worker ended. It is set as soon as the daemon decides to kill it."""
        self.report = control.Report({}, {}, {}, 0.0)
        self.answered: set[int] = set()
        """The models that have run successfully here."""
        self.running_alone: control.RunningAlone | None = None
        self.last_calls: list[running_calls.RunningCall] = []
        """Those that were running when it died."""
        self.loads_under_way = 0
        self.awaited: set[object] = set()
        """The slow commands for which somebody waits. A load is known by its model's number."""
        self.has_served = False
        self.is_ending = False
        self.is_destroying = False
        """Whether its object has been released, and it lives on only for the destructor."""
        self._destroying_seconds = 0.0
        self.awaited_gpu_at = 0.0
        """Waiting for GPU memory is no sign of being stuck."""
        self._memory_kills = memory_kills
        self._call_table = -1
        self._threads = threads
        self._demand_table = demand_table
        self._on_exit = on_exit
        self._lock = threading.RLock()  # A finaliser may post at any moment.
        self._numbers = itertools.count(1)
        self._pending: dict[int, Future[Any]] = {}
        self._outbox: queue.SimpleQueue[tuple[int, control.Command] | None] = queue.SimpleQueue()
        self._ping: Future[control.Report] | None = None
        self._pinged_at = 0.0
        self._is_busy = False
        self._judge: HangJudge | None = None
        self._cancelled: dict[bytes, int] = {}
        """For each open burst, its latest call that was cancelled."""
        self._opening: dict[bytes, int] = {}
        """The model of each burst that the worker has yet to open."""
        self._group_pipe: tuple[int, int] | None = None
        threading.Thread(target=self._supervise, name="worker", daemon=True).start()

    def post(self, command: control.Command) -> None:
        with self._lock:
            match command:
                case control.Cancel(ticket, sequence) if ticket in self._cancelled:
                    self._cancelled[ticket] = sequence
                case control.CloseBurst(ticket):
                    self._cancelled.pop(ticket, None)
        self._outbox.put((0, command))

    def submit(self, command: control.Command) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self.exited.is_set():
                future.set_exception(DeadObjectError(self.exit_reason))
            else:
                number = next(self._numbers)
                self._pending[number] = future
                match command:
                    case control.OpenBurst(ticket, model):
                        self._cancelled[ticket], self._opening[ticket] = -1, model
                        future.add_done_callback(lambda _: self._opening.pop(ticket))
                    case control.LoadModel(model):
                        self.awaited.add(model)
                        future.add_done_callback(lambda _: self.awaited.discard(model))
                self._outbox.put((number, command))
        return future

    def call(self, command: control.Command, deadline: int | None) -> Any:
        answer = self.submit(command)
        if isinstance(command, control.ModelCommand | control.NeededLevels):
            self.awaited.add(answer)
        try:
            return await_answer(answer, deadline)
        finally:
            self.awaited.discard(answer)

    def kill(self, exit_reason: str) -> None:
        with self._lock:
            self.exit_reason, self.is_ending = self.exit_reason or exit_reason, True
            if self.pid and not self.exited.is_set():
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)

    def check_health(self, elapsed: float, limit: HangLimit) -> None:
        """Kills a stuck worker."""
        if not self._judge:  # The launcher has its own limit.
            return
        if self.is_destroying and not self.exit_reason:
            self._destroying_seconds += elapsed
            if self._destroying_seconds > limit.seconds:
                reason = f"the object's clean-up had not ended after {limit.seconds:g} s"
                names = set[str]().union(*self.output.names.copy().values())
                _log.warning("worker %d is killed: %s", self.pid, reason, extra={"models": names})
                self.kill(reason)
            return
        is_starting = not self.started.done()
        if is_starting and self._host and self._host.may_install:  # uv has its own limits too.
            return
        if (own_seconds := monotonic() - self.awaited_gpu_at) < elapsed:
            return
        signs = Signs(
            is_responsive=self._ping is None or self._ping.done(),
            is_loading=is_starting or self.loads_under_way > 0,
            has_awaited_command=is_starting or bool(self.awaited),
            longest_run_seconds=min(self.report.longest_run_seconds, own_seconds),
        )
        if reason := self._judge.verdict(elapsed, limit, signs):
            self.kill(reason)
        elif signs.is_responsive and self._is_ping_due(limit.seconds):
            self._ping, self._pinged_at = self.submit(control.Ping()), monotonic()

    def activities(self, model: int) -> dict[int, running_calls.Activity]:
        """Of each of its models. `model` is one of them. It needs no help from the worker."""
        with suppress(OSError, ValueError, struct.error):  # It has died just now.
            if not self.exit_reason:
                own = model if self.is_for_object else 0
                found = running_calls.read_activities(
                    self._call_table, self.pid, self._cancelled, own
                )
                # While the GIL is held, a newcomer's call waits for its burst.
                for ticket, number in self._opening.copy().items():
                    found[number].waiting += ticket in self._cancelled
                return found
        return {}

    def _is_ping_due(self, hang_timeout: float) -> bool:
        """A busy worker is asked on every tick, so that a crash loses few of its counts."""
        pause = min(_IDLE_PING_SECONDS, hang_timeout / 8)
        return self._is_busy or monotonic() - self._pinged_at > pause

    def _read_open_calls(self) -> list[running_calls.OpenCall]:
        if self.exit_reason:  # Its table may be closed.
            return []
        with suppress(OSError, ValueError, struct.error):  # It has died just now.
            return running_calls.read_open(self._call_table, self.pid, self._cancelled)
        return []

    def _supervise(self) -> None:
        try:
            process = self._spawn()
        except (OSError, RuntimeError) as error:
            self._end(f"the worker could not start: {from_exception(error)}")
            return
        writer = threading.Thread(
            target=self._write, args=[process], name="worker-writer", daemon=True
        )
        try:
            writer.start()
            if self.is_for_object:
                threading.Thread(target=self._end_children, name="worker-exit", daemon=True).start()
        except RuntimeError as error:
            self.kill(f"the worker could not start: {from_exception(error)}")
        with suppress(EOFError, OSError):
            while True:
                self._receive(*process.connection.recv())
        self.kill("")
        code = process.wait()
        self._outbox.put(None)
        if writer.is_alive():
            writer.join()
        process.connection.close()
        self.output.flush()  # Its last words come before the news of its death.
        self.last_calls = running_calls.read_running(self._call_table)
        how = f"exited with status {code}" if code >= 0 else f"died of {_signal_name(-code)}"
        if code == -signal.SIGKILL and self._memory_kills.look():
            how = "was killed for lack of memory (SIGKILL)"
        self._end(f"the worker {how}")

    def _spawn(self) -> Child:
        self._call_table = running_calls.create_table()
        pipe, output = os.pipe()
        try:
            process = self._launch(output)
        except BaseException:
            os.close(pipe)
            raise
        finally:
            os.close(output)
        self.pid = self.memory.pid = process.pid
        self._judge = HangJudge(process.pid, self._read_open_calls)
        try:
            self.output.start(pipe, process.pid)
        except RuntimeError as error:
            self.kill(f"the worker could not start: {from_exception(error)}")
        if self.exit_reason:
            self.kill(self.exit_reason)
        return process

    def _launch(self, output: int) -> Child:
        arguments = self.socket_path, os.getpid(), self._threads, _log.getEffectiveLevel()
        tables = self._demand_table, self._call_table
        if self._host:
            self._group_pipe = os.pipe()
            process = self._launcher.start_object_worker(arguments, tables, output, self._host)
            # The worker dies with the daemon anyway, but the object's children would not.
            processes.tie_group_to_pipe(process.pid, self._group_pipe)
            return process
        return self._launcher.start_model_worker(arguments, tables, output, self._is_one_of_several)

    def _end_children(self) -> None:
        """Processes that an object has forked would keep its worker's sockets open."""
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            self.kill("")

    def _write(self, process: Child) -> None:
        while message := self._outbox.get():
            with suppress(OSError):
                process.connection.send(message)

    def _receive(self, number: int, message: object) -> None:
        match message:
            case control.Started():
                self.started.set_result(message)
            case control.FirstAnswer(model):
                self.answered.add(model)
            case control.RunningAlone():
                self.running_alone = message if message.is_running else None
            case control.Report():
                self._is_busy, self.report = message != self.report, message
            case _ if self._host and isinstance(message, Record):
                self._host.note(message)
        if number:
            with self._lock:
                future = self._pending.pop(number)
            if isinstance(message, Error):
                future.set_exception(message)
            else:
                future.set_result(message)

    def _end(self, exit_reason: str) -> None:
        remove(self.socket_path)
        if self._call_table >= 0:
            os.close(self._call_table)
        for end in self._group_pipe or ():
            os.close(end)
        with self._lock:
            was_killed, self.exit_reason = bool(self.exit_reason), self.exit_reason or exit_reason
            waiting = [*self._pending.values(), self.started]
            self._pending.clear()
            self.exited.set()
        if not self.started.done() and not was_killed:
            _log.error("%s", self.exit_reason)
        for future in waiting:
            if not future.done():
                future.set_exception(DeadObjectError(self.exit_reason))
        self._on_exit()


def await_answer(answer: Future[Any], deadline: int | None) -> Any:
    try:
        return answer.result(seconds_left(deadline))
    except TimeoutError:
        raise MissedDeadlineError("the model's worker did not answer in time") from None


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
