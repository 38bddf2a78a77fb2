"""Sets up a new worker process, whether it was forked or executed, and runs its service."""

import faulthandler
import os
import signal
import threading
from typing import NoReturn

from ...system import processes


def run(
    role: str,
    socket_path: str,
    daemon: int,
    threads: int,
    log_level: int,
    control: int,
    demand_table: int,
    call_table: int,
) -> NoReturn:
    """`role` is "object" for a shared Python object, or "model". The last three are descriptors."""
    processes.die_with_parent(daemon)
    threading.excepthook = _die
    faulthandler.enable(all_threads=False)
    os.set_inheritable(control, False)
    os.set_inheritable(demand_table, False)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It logs to a terminal from the background.
    if threads:
        # Every worker takes the same cores, so all of them together stay within the budget.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])

    # Only now, since libraries count the cores as they are imported.
    from multiprocessing.connection import Connection

    from ...contexts.cpu import CpuContext
    from ...control import start_logging
    from ...control.running_calls import CallTable
    from ..scheduling.demand_table import DemandTable

    start_logging(log_level)
    cpu, calls = CpuContext(threads), CallTable(call_table)
    given = Connection(control), socket_path, cpu, DemandTable(demand_table)
    if role == "object":
        from .object_service import ObjectService

        ObjectService(*given, calls).run()
    else:
        from .tensor_service import TensorService

        TensorService(*given, calls).run()
    os._exit(0)  # An engine's clean-up may wait for a run that never ends.


def _die(failure: threading.ExceptHookArgs) -> None:
    """A worker that has lost a thread would hang; one that exits is replaced."""
    threading.__excepthook__(failure)
    os._exit(1)
