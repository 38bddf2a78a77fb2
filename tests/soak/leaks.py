"""Measures what processes hold, under load and at rest."""

import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil

from tests.support.drivers import entries_of, mapped_pools
from tests.support.waiting import eventually

from .stage import PATIENCE

GROWTH_MB = 8


class Holdings(NamedTuple):
    megabytes: float
    descriptors: int
    pools: int

    def __str__(self):
        return f"{self.megabytes:.1f} MB, {self.descriptors} descriptors, {self.pools} pools"


def under_load(stage):
    """By process. It takes the least of a few looks, since calls come and go."""
    own = {"client": stage.clients[0].pid, "daemon": stage.driver.process.pid}
    processes = {name: psutil.Process(pid) for name, pid in own.items()}
    for name in stage.models:
        processes[name] = stage.wait_for(lambda name=name: stage.worker(name), f"worker of {name}")
    looks = {name: [] for name in processes}
    for _ in range(3):
        for name, process in processes.items():
            with suppress(psutil.NoSuchProcess, OSError):  # It was replaced for being slow.
                memory = process.memory_info()
                # Clients come and go with pools of megabytes, so those are only counted.
                private = (memory.rss - memory.shared) / 1e6
                looks[name].append((private, process.num_fds(), len(mapped_pools(process))))
        time.sleep(0.05)
    return {name: Holdings(*map(min, *seen, seen[0])) for name, seen in looks.items() if seen}


def growths(stage, first, last):
    """Prints both, and returns the names of the processes that have grown too much."""
    # Each client may have a few more bursts open than it had, one for each thread or task.
    handles = 16 + 6 * len(stage.clients)
    grown = []
    for name in filter(last.__contains__, first):
        print(f"  {stage.name} {name}: {first[name]} -> {last[name]}")
        megabytes = GROWTH_MB + stage.swing_mb * (name in stage.models)
        if any(np.subtract(last[name], first[name]) >= (megabytes, handles, handles)):
            grown.append(f"{stage.name} {name}")
    return grown


def at_rest(driver, models):
    """The driver's descriptors, mapped pools and entries in /dev/shm, once its clients are gone."""
    eventually(lambda: len(driver.status()["models"]) == models, PATIENCE)
    driver.await_rest()
    for spare in driver.spares():  # Whether there is one depends on what came before.
        with suppress(psutil.NoSuchProcess):
            spare.kill()
    eventually(lambda: len(driver.processes()) == 2 + models, PATIENCE)
    processes = driver.processes()
    measures = psutil.Process.num_fds, lambda p: len(mapped_pools(p)), lambda p: len(entries_of(p))
    return tuple(sum(map(measure, processes)) for measure in measures)


class Baseline:
    """What a driver holds before its first client comes."""

    def __init__(self, stage):
        self._stage = stage
        self._models = len(stage.driver.status()["models"])
        self._fresh = at_rest(stage.driver, self._models)

    def check(self):
        most, end = np.add(self._fresh, (1, 0, 0)), time.monotonic() + 30
        while any((now := at_rest(self._stage.driver, self._models)) > most):
            assert time.monotonic() < end, f"{self._stage.name} holds {now}, not {self._fresh}"
        print(f"  {self._stage.name}: {self._fresh} -> {now}")
