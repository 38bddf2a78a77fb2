"""`make soak`: eight clients check every answer while processes are killed and stopped."""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import nnburst
from tests.support import onnx_models, sequence_models
from tests.support.drivers import ROOT, Driver, kill, mapped_pools, shm_entries
from tests.support.onnx_models import node, value
from tests.support.waiting import PATIENCE, eventually

from .client import CALLS, COLUMNS, ERRORS, FOLLOWED, OBJECT_CALLS, SLOWEST_MS, STEPS, WRONG
from .publisher import NAME, Publisher

CLIENTS = 8
HANG_TIMEOUT = 2
FAULTS = {
    ("kill", "client"): 4,
    ("kill", "worker"): 6,
    ("kill", "daemon"): 1,
    ("stop", "client"): 2,
    ("stop", "worker"): 3,
    ("stop", "daemon"): 2,
    ("freeze", "worker"): 1,
    ("kill", "object"): 3,
    ("stop", "object"): 2,
    ("freeze", "object"): 1,
    ("kill", "stream"): 3,
    ("stop", "stream"): 2,
    ("kill", "name"): 3,
    ("stop", "name"): 2,
}
MODEL_NAMES = {"worker": "soak", "object": "negator", "stream": "stream", "name": NAME}
GROWTH_MB = 8


def model():
    """y = -x, and `copies` holds n copies of x's largest element."""
    nodes = [
        node("Neg", ["x"], ["y"]),
        node("ReduceMax", ["x"], ["largest"]),
        node("Unsqueeze", ["n", "axis"], ["shape"]),
        node("Expand", ["largest", "shape"], ["copies"]),
    ]
    inputs = [value("x", ["size"], "int64"), value("n", [], "int64")]
    outputs = [value("y", ["size"], "int64"), value("copies", ["count"], "int64")]
    return onnx_models.build(nodes, inputs, outputs, axis=np.int64([0]))


class Soak:
    def __init__(self, folder, seed):
        self.folder, self.chance = folder, random.Random(seed)
        self.path = onnx_models.save(model(), folder / "soak.onnx")
        onnx_models.save(sequence_models.running_sum(), folder / "stream.onnx")
        self.driver = Driver(folder, self.path, f"--hang-timeout={HANG_TIMEOUT}")
        self.numbers, self.tallies, self.faults = itertools.count(), [], Counter()
        self.publisher = Publisher(folder, self.driver.address)
        self.clients = [self.start_client() for _ in range(CLIENTS)]

    def start_client(self):
        number = next(self.numbers)
        self.tallies.append(
            tally := np.memmap(self.folder / f"{number}", np.int64, "w+", shape=len(COLUMNS))
        )
        arguments = self.path, self.driver.address, str(number), tally.filename
        with open(self.folder / "clients.log", "ab") as log:
            command = [sys.executable, "-m", "tests.soak.client", *arguments]
            return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log, cwd=ROOT), tally

    def total(self, column):
        return sum(int(tally[column]) for tally in self.tallies)

    def await_progress(self):
        """Every client gets another right answer: so none hangs."""
        for process, tally in self.clients:
            before = int(tally[CALLS])
            eventually(lambda p=process, t=tally, b=before: p.poll() or t[CALLS] > b)
            assert process.poll() is None, (self.folder / "clients.log").read_text()

    def strike(self, kinds=FAULTS):
        [(action, victim)] = self.chance.choices(list(kinds), [FAULTS[kind] for kind in kinds])
        # The first client is never killed, so that one process's memory shows the whole run.
        index = self.chance.randrange(1, CLIENTS)
        pids = {"client": self.clients[index][0].pid, "daemon": self.driver.process.pid}
        process = psutil.Process(pids[victim]) if victim in pids else self.worker(victim)
        self.faults[f"{action} {victim}"] += 1
        if action != "kill":
            process.suspend()
            if action == "stop":
                time.sleep(self.chance.uniform(0.01, 0.3))
                process.resume()
        elif victim == "daemon":
            self.driver.kill()
            self.driver.start()
        else:
            kill(process)
            if victim == "client":
                self.clients[index][0].communicate()
                self.clients[index] = self.start_client()

    def worker(self, kind):
        """Of a model, or of one of the shared object's replicas."""

        def busiest():
            rows = [row for row in self.driver.status()["models"] if row["state"] == "ready"]
            rows = [row for row in rows if row["name"] == MODEL_NAMES[kind]]
            return rows and max(rows, key=lambda row: row["bursts"])["worker_pid"]

        return psutil.Process(eventually(busiest))

    def megabytes(self):
        self.await_progress()
        client, daemon = (psutil.Process(p.pid) for p in (self.clients[0][0], self.driver.process))
        processes = {
            "client": client,
            "daemon": daemon,
        } | {kind: self.worker(kind) for kind in MODEL_NAMES if kind != "name"}
        found = {name: process.memory_info() for name, process in processes.items()}
        # The object's clients come and go with pools of megabytes, so those do not count.
        return {n: (m.rss - m.shared * (n == "object")) / 1e6 for n, m in found.items()}

    def run(self, calls, faults, kinds, end):
        calls, faults = calls + self.total(CALLS), faults + self.faults.total()
        while self.total(CALLS) < calls or self.faults.total() < faults:
            assert time.monotonic() < end, "out of time"
            with suppress(psutil.NoSuchProcess):  # A name's worker may go with its version.
                self.strike(kinds)
            time.sleep(self.chance.choice((0, 0.05, 0.3, 0.6)))
            if self.faults.total() % 5 == 0:
                self.await_progress()

    def stop_clients(self):
        for process, _ in self.clients:
            process.communicate(timeout=PATIENCE)
            assert process.returncode == 0
        self.publisher.stop()
        nnburst.unpublish(NAME, address=self.driver.address)

    def footprint(self):
        """The driver's descriptors and mapped pools, once it is at rest."""
        eventually(lambda: len(self.driver.status()["models"]) == 1)
        self.driver.await_rest()
        for spare in self.driver.spares():  # Whether there is one depends on what came before.
            with suppress(psutil.NoSuchProcess):
                spare.kill()
        eventually(lambda: len(self.driver.processes()) == 3)
        processes = self.driver.processes()
        return sum(p.num_fds() for p in processes), sum(len(mapped_pools(p)) for p in processes)

    def close(self):
        for process, _ in self.clients:
            process.kill()
            process.wait()
        with suppress(subprocess.TimeoutExpired):
            self.driver.stop()
        self.publisher.stop()


def check(soak, calls, faults, end):
    soak.run(calls // 10, faults // 10, FAULTS, end)
    first = soak.megabytes()
    soak.run(calls // 2, faults // 2, FAULTS, end)
    # Then the daemon lives on, and at last the worker too, so that their leaks would add up.
    lasting_daemon = [kind for kind in FAULTS if kind != ("kill", "daemon")]
    soak.run(calls // 5, faults // 4, lasting_daemon, end)
    lasting_worker = [kind for kind in lasting_daemon if kind[0] == "stop" or kind[1] == "client"]
    # A worker that has replaced another may have served other models, and imported more for them.
    first |= {name: size for name, size in soak.megabytes().items() if name in MODEL_NAMES}
    soak.run(calls // 5, faults // 5, lasting_worker, end)
    last = soak.megabytes()
    soak.stop_clients()

    slowest = max(int(tally[SLOWEST_MS]) for tally in soak.tallies)
    print(f"{soak.total(CALLS)} answers, {soak.total(WRONG)} wrong; slowest call {slowest} ms")
    print(f"{soak.total(OBJECT_CALLS)} of them came from a shared object")
    print(f"{soak.total(STEPS)} were steps of batched streams")
    print(f"{soak.total(FOLLOWED)} followed a name through {soak.publisher.changes} versions")
    print(f"{soak.total(ERRORS)} calls ended in a timeout or a dead peer")
    print(f"{soak.faults.total()} faults: {dict(sorted(soak.faults.items()))}")
    print("resident MB:", ", ".join(f"{n} {first[n]:.1f} to {last[n]:.1f}" for n in first))
    assert soak.total(WRONG) == 0 < soak.total(FOLLOWED)
    assert (soak.folder / "clients.log").read_text() == ""
    assert "Traceback" not in soak.driver.log.read_text(), soak.driver.log.read_text()
    assert all(last[name] - first[name] < GROWTH_MB for name in first)

    (soak.folder / "fresh").mkdir()
    used, soak.driver = soak.driver, Driver(soak.folder / "fresh", soak.path)
    with soak.driver:
        fresh = soak.footprint()
    soak.driver = used
    eventually(lambda: all(np.less_equal(soak.footprint(), (fresh[0] + 1, 0))))
    print(f"descriptors and mapped pools: {soak.footprint()}; in a fresh driver: {fresh}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=900, help="fail if it takes longer")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    before, began = shm_entries(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), arguments.seed)
        try:
            check(soak, arguments.calls, arguments.faults, began + arguments.seconds)
        finally:
            soak.close()
    assert not (left := shm_entries() - before), f"left in /dev/shm: {left}"
    print(f"nothing left in /dev/shm; passed in {time.monotonic() - began:.0f} s")


main()
