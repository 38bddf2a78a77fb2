"""Where the cores' time goes while clients call: to idling, to migrations, or to the engine."""

import re
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil


class CoreProfile:
    """It adds up all the rounds of one way of calling. The driver needs `--metrics`.

    Idle time includes the wait before each round, so compare it with that of private copies.
    """

    def __init__(self, driver, clients):
        self._driver, self._clients = driver, clients
        self._cores = self._counts = 0

    @contextmanager
    def watching(self):
        counts, cores = self._read_counts(), _read_cores()
        yield
        self._cores += _read_cores() - cores
        self._counts += self._read_counts() - counts

    def describe(self, calls):
        idle, stolen, total = self._cores.T
        idle, (migrations, runs, seconds) = idle / np.maximum(total, 1), self._counts
        engine = f"; {seconds / runs * 1e6:.1f} µs in the worker's engine" if runs else ""
        return (
            f"idle {idle.mean():.0%} (cores from {idle.min():.0%} to {idle.max():.0%}); "
            f"stolen {stolen.sum() / max(total.sum(), 1):.0%}; "
            f"{1000 * migrations / calls:.1f} migrations in 1,000 calls{engine}"
        )

    def _read_counts(self):
        status = self._driver.status()
        pids = {row["worker_pid"] for row in status["models"]} | {c.pid for c in self._clients}
        totals = {name: sum(s.value for s in own) for name, own in self._driver.metrics().items()}
        runs, seconds = totals["nnburst_executions"], totals["nnburst_compute_seconds"]
        return np.array([sum(map(_count_migrations, pids)), runs, seconds])


def _read_cores():
    times = psutil.cpu_times(percpu=True)
    usable = (times[core] for core in psutil.Process().cpu_affinity())
    return np.array([(core.idle, core.steal, sum(core)) for core in usable])


def _count_migrations(pid):
    count = 0
    for path in Path(f"/proc/{pid}/task").glob("*/sched"):
        with suppress(OSError):  # The thread has ended.
            count += int(re.search(r"nr_migrations\s*:\s*(\d+)", path.read_text())[1])
    return count
