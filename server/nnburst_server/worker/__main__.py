"""Started by the daemon: DEMAND_DESCRIPTOR THREADS CONTROL_DESCRIPTOR SOCKET_PATH DAEMON_PID."""

import ctypes
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

from ..contexts.cpu import CpuContext
from ..control import start_logging
from .scheduling.demand_table import DemandTable
from .service import Service

_PR_SET_PDEATHSIG = 1


def _die(failure: threading.ExceptHookArgs) -> None:
    """A worker that has lost a thread would hang; one that exits is replaced."""
    threading.__excepthook__(failure)
    os._exit(1)


threading.excepthook = _die
demand, threads, descriptor, daemon = (int(sys.argv[position]) for position in (1, 2, 3, 5))
# The kernel's doing, so it also ends a worker that is stopped or stuck.
ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
if os.getppid() == daemon:
    os.set_inheritable(descriptor, False)
    os.set_inheritable(demand, False)
    start_logging()
    if threads:
        # Every worker takes the same cores, so all of them together stay within the budget.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    Service(Connection(descriptor), sys.argv[4], CpuContext(threads), DemandTable(demand)).run()
os._exit(0)  # An engine's clean-up may wait for a run that never ends.
