"""The template: a process that imports what every worker needs, and forks them on request.

The workers share its memory, and start in milliseconds. It never loads a user's model and has one
thread, so a fork copies no lock that is held.
"""

import functools
import gc
import json
import os
import socket
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ...system import processes
from . import startup

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_REQUEST_BYTES, _REQUEST_DESCRIPTORS = 8192, 5
_USED_BY_THE_DAEMON_TOO = (
    "nnburst_server.control",
    "nnburst_server.onnx_outline",
    "nnburst_shared.contract.validation",
    "nnburst_shared.graph.wire",
    "nnburst_shared.system.segments",
)


def fork() -> tuple[int, socket.socket] | None:
    """Forks the template from a daemon that has opened nothing yet, so the two share memory too.

    Returns its process id and the socket for requests, or None if a fork is not possible.
    """
    # Otherwise importing NumPy starts a thread for each core.
    is_chosen = _BLAS_THREADS in os.environ
    os.environ.setdefault(_BLAS_THREADS, "1")
    try:
        for name in _USED_BY_THE_DAEMON_TOO:
            import_module(name)
        if not processes.has_one_thread():
            return None
        gc.freeze()  # A collection would write to every shared page.
        daemon, (near, far) = os.getpid(), socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far:
            if not (pid := os.fork()):
                near.close()
                run(far, daemon)
        return pid, near
    except OSError:
        return None
    finally:
        if not is_chosen:
            del os.environ[_BLAS_THREADS]


def run(requests: socket.socket, daemon: int) -> NoReturn:
    """Exits at once if a library has started a thread. The daemon then executes its workers."""
    try:
        os.setpgid(0, 0)  # A terminal's Ctrl-C is for the daemon to handle.
        processes.die_with_parent(daemon)
        processes.set_title("nnburst_server.template")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)  # The standard output may be a pipe whose reader waits for its end.
        _import_ahead()
        while processes.has_one_thread():
            request, descriptors, *_ = socket.recv_fds(
                requests, _REQUEST_BYTES, _REQUEST_DESCRIPTORS
            )
            if not request:
                break
            is_one_of_several, *arguments = json.loads(request)
            if is_one_of_several:
                _rehearse()
            with suppress(OSError):  # The daemon notices that the descriptors close.
                if processes.has_one_thread():
                    _fork_worker(requests, arguments, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _import_ahead() -> None:
    from ..tensors import discovery
    from . import heap

    import_module("nnburst_server.worker.process.tensor_service")
    discovery.import_built_in_backends()
    gc.freeze()
    heap.trim()


@functools.cache
def _rehearse() -> None:
    """Saves each later worker 1.5 MB. It pages in 10 MB of code, so it waits until that pays."""
    with suppress(Exception):  # A worker will report what is wrong with the engine.
        from ...backends.onnx_runtime.rehearsal import open_a_first_session

        open_a_first_session()
    gc.freeze()


def _fork_worker(requests: socket.socket, arguments: list[Any], descriptors: list[int]) -> None:
    """Forks twice, so that the daemon adopts the worker, and the template's death harms none."""
    reader, writer = os.pipe()
    try:
        if middle := os.fork():
            os.waitpid(middle, 0)
            return
        try:
            if os.fork():
                os._exit(0)
            requests.close()
            os.close(writer)
            os.read(reader, 1)  # Returns once the middle process has gone.
            os.close(reader)
            _become_worker(arguments, *descriptors)
        except BaseException:
            traceback.print_exc()
        finally:  # Printing fails once the daemon has died, and the child must never return.
            os._exit(1)
    finally:
        os.close(reader)
        os.close(writer)


def _become_worker(arguments: list[Any], output: int, errors: int, *descriptors: int) -> NoReturn:
    for given, standard in (output, 1), (errors, 2):
        os.dup2(given, standard)
        os.close(given)
    os.setpgid(0, 0)
    processes.set_title("nnburst_server.worker")
    with Connection(os.dup(descriptors[0])) as control:
        control.send(os.getpid())
    startup.run(*arguments, *descriptors)
