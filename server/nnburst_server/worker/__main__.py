"""Started by the daemon: ROLE DEMAND_TABLE CALL_TABLE THREADS CONTROL SOCKET_PATH DAEMON_PID.

ROLE is "object" for a shared Python object. Otherwise it is "spare" if nobody is waiting for the
worker, or else "needed". The tables and CONTROL are descriptors.
"""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module

_PR_SET_PDEATHSIG = 1


def _die(failure: threading.ExceptHookArgs) -> None:
    """A worker that has lost a thread would hang; one that exits is replaced."""
    threading.__excepthook__(failure)
    os._exit(1)


def _import_in_idle_time() -> None:
    """A thread cannot leave the idle policy without privileges, so this one then ends."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    import_module("nnburst_server.worker.service")
    import_module("nnburst_server.worker.discovery").import_built_in_backends()


def _serve(demand: int, calls: int, threads: int, control: int, socket_path: str) -> None:
    from multiprocessing.connection import Connection

    from ..contexts.cpu import CpuContext
    from ..control import start_logging
    from ..running_calls import CallTable
    from .discovery import Backends
    from .object_service import ObjectService
    from .scheduling.demand_table import DemandTable
    from .scheduling.scheduler import Scheduler
    from .service import Service

    start_logging()
    given = Connection(control), socket_path, (cpu := CpuContext(threads)), DemandTable(demand)
    if sys.argv[1] == "object":
        ObjectService(*given, CallTable(calls)).run()
    else:
        Service(*given, Backends(), Scheduler(cpu.threads, CallTable(calls))).run()


threading.excepthook = _die
faulthandler.enable(all_threads=False)
demand, calls, threads, control, daemon = (int(sys.argv[at]) for at in (2, 3, 4, 5, 7))
# The kernel's doing, so it also ends a worker that is stopped or stuck.
ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
if os.getppid() == daemon:
    os.set_inheritable(control, False)
    os.set_inheritable(demand, False)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It logs to a terminal from the background.
    if threads:
        # Every worker takes the same cores, so all of them together stay within the budget.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    # Otherwise importing NumPy starts threads, which would keep the idle policy.
    if sys.argv[1] == "spare" and os.environ["OPENBLAS_NUM_THREADS"] == "1":
        (importer := threading.Thread(target=_import_in_idle_time)).start()
        importer.join()
    _serve(demand, calls, threads, control, sys.argv[6])
os._exit(0)  # An engine's clean-up may wait for a run that never ends.
