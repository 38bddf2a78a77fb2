"""`share`, beside a multiprocessing manager and beside private copies."""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from multiprocessing.managers import BaseManager

import numpy as np

import nnburst
from nnburst.cli.timing import compare
from tests.support.drivers import ROOT, Driver

from .cuda import gpu_megabytes
from .latency import LARGE, SECONDS, figures
from .rounds import calls_per_second, mean_batch, median_rates, start_clients
from .throughput import megabytes

CLIENT = "benchmarks.sharing_client"


class Echo:
    def echo(self, value):
        return value


class Manager(BaseManager):
    pass


Manager.register("Echo", Echo)


def against_a_manager(report, folder):
    random = np.random.default_rng(0)
    values = {
        "a number": (5, 0.35),
        "a short text": ("a short text", 0.35),
        "64 floats": (random.normal(size=64).astype(np.float32), 0.35),
        "a 6 MB array": (random.normal(size=LARGE).astype(np.float32), 0.2),
    }
    with Manager() as manager, Driver(folder) as driver:
        sides = {"manager": manager.Echo(), "ours": nnburst.share(Echo, address=driver.address)}
        driver.await_rest()
        report.heading("A method that returns its argument, against a manager's proxy")
        for label, (value, limit) in values.items():
            calls = {name: partial(side.echo, value) for name, side in sides.items()}
            theirs, ours = compare(calls, SECONDS).values()
            np.testing.assert_equal([call() for call in calls.values()], [value] * 2)
            detail = f"{figures(ours)}; theirs {figures(theirs)}"
            report.row(label, ours.median_us / theirs.median_us, detail, limit)


def save_expected(folder, work):
    subprocess.run([sys.executable, "-m", CLIENT, work, folder, "expect"], check=True, cwd=ROOT)


def sentence_encoder(report, folder):
    clients = 8, CLIENT, "sentences", folder
    save_expected(folder, "sentences")
    # PSS splits shared libraries among all who map them, so each side is weighed without the other.
    with ExitStack() as stack:
        private_memory = megabytes(start_clients(stack, *clients, "private"))
    with Driver(folder) as driver, ExitStack() as stack:
        sharing = start_clients(stack, *clients, driver.address)
        driver.await_rest()
        shared_memory = megabytes([*sharing, *driver.processes()])
        ours, theirs = median_rates(sharing, start_clients(stack, *clients, "private"))
        mean = mean_batch(driver, "sentences")
    report.heading(f"8 processes that send one short text to MiniLM, in batches of {mean:.1f}")
    report.row("throughput", ours / theirs, f"{ours:.0f} and {theirs:.0f} calls/s", at_least=1.5)
    detail = f"{shared_memory:.0f} and {private_memory:.0f} MB"
    report.row("total PSS", shared_memory / private_memory, detail, 0.35)


def bert_on_cuda(report, folder):
    save_expected(folder, "bert")
    with Driver(folder) as driver, ExitStack() as stack:
        sides, memory = [], []
        for way in driver.address, "private":
            before = gpu_megabytes()
            sides.append(start_clients(stack, 15, CLIENT, "bert", folder, way))
            calls_per_second(sides[-1], 2)
            memory.append(gpu_megabytes() - before)
        ours, theirs = median_rates(*sides, rounds=5)
        mean = mean_batch(driver, "bert")
    report.heading(f"15 processes that send 128 tokens to eager BERT, in batches of {mean:.1f}")
    report.row("throughput", ours / theirs, f"{ours:.0f} and {theirs:.0f} calls/s", at_least=2.5)
    report.row("GPU memory", memory[0] / memory[1], f"{memory[0]} and {memory[1]} MiB", 0.2)
