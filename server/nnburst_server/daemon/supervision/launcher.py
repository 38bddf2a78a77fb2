"""Starts the daemon's child processes, and collects them when they end."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from nnburst_shared.objects.reads import Record

from ...system import processes

_FORK_SECONDS = 5.0
_log = logging.getLogger(__name__)


class Child(NamedTuple):
    pid: int
    connection: "Connection[Any, Any]"
    wait: Callable[[], int]
    """Returns the exit status, or the negated number of the signal."""


class ObjectHost(NamedTuple):
    """How to start a shared object's worker."""

    interpreter: str
    environment: Mapping[bytes, bytes]
    note: Callable[[Record], None]
    """Gets what the worker has read."""
    may_install: bool
    """Whether it may wait for uv before it starts."""


class Template(NamedTuple):
    pid: int
    requests: socket.socket


class Launcher:
    """Has the template (worker/template.py) fork workers. Without one, it executes them."""

    def __init__(self, template: Template | None) -> None:
        self._lock = threading.Lock()
        self._awaited: set[int] = set()
        self._may_fork = processes.adopt_orphans()
        self._template = template
        self._watcher: threading.Thread | None = None
        if template:
            self._awaited.add(template.pid)
            self._watch(self._await_template, template, partial(_wait, template.pid))

    def start_model_worker(
        self,
        arguments: Sequence[str | int],
        tables: Sequence[int],
        output: int,
        is_one_of_several: bool,
    ) -> Child:
        """An executed worker dies with the thread that calls this, so the thread must stay."""
        with self._lock:
            forked = (
                self._fork([is_one_of_several, "model", *arguments], tables, output)
                if self._may_fork
                else None
            )
            return forked or self._execute(
                ["model", *arguments], tables, output, _model_environment()
            )

    def start_object_worker(
        self, arguments: Sequence[str | int], tables: Sequence[int], output: int, host: ObjectHost
    ) -> Child:
        """It is always executed, since libraries read the environment as they are imported."""
        with self._lock:
            return self._execute(
                ["object", *arguments], tables, output, host.environment, host.interpreter
            )

    def collect_orphans(self) -> None:
        """The daemon also adopts the processes that its workers leave behind."""
        if self._lock.acquire(blocking=False):
            try:
                with suppress(ChildProcessError):
                    flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
                    while (
                        end := os.waitid(os.P_ALL, 0, flags)
                    ) and end.si_pid not in self._awaited:
                        os.waitpid(end.si_pid, 0)
            finally:
                self._lock.release()

    def close(self) -> None:
        self._may_fork = False
        self._end_template()

    def _fork(
        self, arguments: Sequence[str | int], tables: Sequence[int], output: int
    ) -> Child | None:
        near, far = Pipe()
        with suppress(EOFError, OSError):
            with far:
                requests = (self._template or self._start_template()).requests
                descriptors = output, output, far.fileno(), *tables
                socket.send_fds(requests, [json.dumps(arguments).encode()], descriptors)
            if near.poll(_FORK_SECONDS):
                self._awaited.add(pid := near.recv())
                return Child(pid, near, partial(self._collect, pid, partial(_wait, pid)))
            _log.warning("the template forked no worker in %g s, and is replaced", _FORK_SECONDS)
            self._end_template()
        near.close()
        return None

    def _execute(
        self,
        arguments: Sequence[str | int],
        tables: Sequence[int],
        output: int,
        environment: Mapping[bytes, bytes],
        python: str = sys.executable,
    ) -> Child:
        near, far = Pipe()
        with far:
            descriptors = far.fileno(), *tables
            arguments = *arguments, *descriptors
            process = _run_worker_module(arguments, descriptors, environment, python, output)
        self._awaited.add(process.pid)
        return Child(process.pid, near, partial(self._collect, process.pid, process.wait))

    def _start_template(self) -> Template:
        started: Future[Template] = Future()

        def start_and_await() -> None:  # It dies with the thread that started it.
            try:
                near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with far:
                    arguments = "template", far.fileno(), os.getpid()
                    process = _run_worker_module(arguments, [far.fileno()], _model_environment())
            except OSError as error:
                return started.set_exception(error)
            self._awaited.add(process.pid)
            self._template = template = Template(process.pid, near)
            started.set_result(template)
            return self._await_template(template, process.wait)

        self._watch(start_and_await)
        return started.result()

    def _watch(self, target: Callable[..., None], *arguments: object) -> None:
        watcher = threading.Thread(target=target, args=arguments, name="template", daemon=True)
        watcher.start()
        self._watcher = watcher

    def _await_template(self, template: Template, wait: Callable[[], int]) -> None:
        """If it is killed, the next worker's start replaces it."""
        end = os.waitid(os.P_PID, template.pid, os.WEXITED | os.WNOWAIT)
        if end and end.si_code == os.CLD_EXITED:
            self._may_fork = False
            _log.warning("workers cannot be forked, so each takes about 30 MB more memory")
        self._template = None
        self._collect(template.pid, wait)

    def _end_template(self) -> None:
        if template := self._template:
            with suppress(ProcessLookupError):
                os.kill(template.pid, signal.SIGKILL)
        if self._watcher:
            self._watcher.join(_FORK_SECONDS)

    def _collect(self, pid: int, wait: Callable[[], int]) -> int:
        try:
            return wait()
        finally:
            self._awaited.discard(pid)


def _model_environment() -> dict[bytes, bytes]:
    return {b"OPENBLAS_NUM_THREADS": b"1", **os.environb}


def _run_worker_module(
    arguments: Sequence[str | int],
    descriptors: Sequence[int],
    environment: Mapping[bytes, bytes],
    python: str = sys.executable,
    output: int | None = None,
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [python, "-P", "-m", "nnburst_server.worker", *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=descriptors,
        # A terminal's Ctrl-C is for the daemon to handle. A new session would also be a new
        # scheduling group, in which hand-offs cost twice as much.
        process_group=0,
        env=environment,
    )


def _wait(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
