"""A driver with its clients."""

import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil

import nnburst
from tests.support.drivers import ROOT, Driver

from .client import AWAITED, WORKLOADS
from .tally import CHECKED, COLUMNS, ROUNDS, SLOWEST_MS, Tally

PATIENCE = 180
"""Seconds after which a wait is a hang. On a crowded machine, PyTorch takes a minute to start."""


class PatientDriver(Driver):
    def status(self):
        """On a crowded machine, a daemon may miss the few seconds that `status` gives it."""
        end = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < end:
            with suppress(nnburst.DeviceUnavailableError):
                return super().status()
            time.sleep(0.1)
        return super().status()


class Stage:
    name: str
    weights: dict[str, float]
    """How often faults hit a client, the daemon, and each model's worker."""
    models = ()
    """Those whose workers last unless a fault kills them."""
    can_freeze = False
    """Whether the driver soon replaces a worker that stays stopped."""
    swing_mb = 0
    """How much a worker's memory varies without a leak."""
    client_prefix = driver_prefix = ()

    def __init__(self, folder):
        self.folder = folder / self.name
        self.folder.mkdir()
        self.kinds = [workload.__name__ for workload in WORKLOADS[self.name]]
        self.clients, self.helpers, self.publishers = {}, [], []
        self.log = self.folder / "clients.log"
        self._of_the_dead = np.zeros((len(self.kinds), len(COLUMNS)), np.int64)
        flags = self.prepare()
        self.driver = PatientDriver(self.folder, *flags, prefix=self.driver_prefix, start=False)

    def prepare(self):
        """Returns the driver's arguments."""
        return ()

    def begin(self):
        """Called before the first client starts."""

    def start_client(self):
        number = max(self.clients, default=-1) + 1
        arguments = self.name, self.folder, self.driver.address, str(number)
        command = [*self.client_prefix, sys.executable, "-m", "tests.soak.client", *arguments]
        with self.log.open("ab") as log:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log, cwd=ROOT)
        self.clients[number] = process

    def replace_client(self, number):
        self.clients[number].kill()
        self.clients[number].communicate()
        self.start_client()
        self._of_the_dead = _combined([self._of_the_dead, self._counts_of(number)])
        del self.clients[number]

    def counts(self):
        """A row for each kind."""
        return _combined([self._of_the_dead, *map(self._counts_of, self.clients)])

    def worker(self, name):
        """The process of the model's busiest replica, or None."""
        rows = [row for row in self.driver.status()["models"] if row["name"] == name]
        with suppress(psutil.NoSuchProcess):
            if ready := [row for row in rows if row["state"] in ("ready", "asleep")]:
                return psutil.Process(max(ready, key=lambda row: row["bursts"])["worker_pid"])
        return None

    def check_health(self):
        assert not (complaints := self.log.read_text()), f"{self.name}: {complaints}"
        assert all(process.poll() is None for process in self.clients.values()), "a client died"
        assert not any(helper.poll() for helper in self.helpers), "a helper failed"
        assert self.driver.process.poll() is None, self.driver.log.read_text()[-5000:]
        for publisher in self.publishers:
            publisher.check()

    def wait_for(self, condition, what):
        began = time.monotonic()
        while not (value := condition()):
            self.check_health()
            if (seconds := time.monotonic() - began) > 1.5:
                (self.folder / AWAITED).touch()
            assert seconds < PATIENCE, f"{self.name}: no {what} after {PATIENCE} s"
            time.sleep(0.05)
        (self.folder / AWAITED).unlink(missing_ok=True)
        return value

    def expect_answers(self):
        """Returns what waits until every client has had another answer, so that none hangs."""
        return self._expect(lambda counts: counts[:, CHECKED].sum(), 1, "answer")

    def expect_rounds(self, count):
        """The same, for whole rounds of every kind."""
        return self._expect(lambda counts: counts[:, ROUNDS], count, "round")

    def finish(self):
        for process in self.clients.values():
            process.stdin.close()
        codes = [process.wait(PATIENCE) for process in self.clients.values()]
        assert not any(codes) and not self.log.read_text(), f"{codes}: {self.log.read_text()}"

    def close(self):
        for process in *self.clients.values(), *self.helpers:
            process.kill()
            process.wait()
        if self.driver.process:
            with suppress(subprocess.TimeoutExpired):
                self.driver.stop()
        for publisher in self.publishers:
            with suppress(Exception):  # `finish` or `check_health` has reported it.
                publisher.stop(PATIENCE)

    def _expect(self, measure, more, what):
        goals = {number: measure(self._counts_of(number)) + more for number in self.clients}

        def wait():
            for number, goal in goals.items():
                self.wait_for(
                    lambda n=number, g=goal: np.all(measure(self._counts_of(n)) >= g),
                    f"{what} for client {number}",
                )

        return wait

    def _counts_of(self, number):
        return np.array([Tally.read(self.folder / f"tally{number}", kind) for kind in self.kinds])


def _combined(tables):
    total = np.sum(tables, axis=0)
    total[:, SLOWEST_MS] = np.max(tables, axis=0)[:, SLOWEST_MS]
    return total
