"""Eight processes that share a model, beside eight with a copy each."""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import psutil

from tests.support import onnx_models, real_models
from tests.support.drivers import ROOT, Driver

CLIENTS = 8
ROUNDS = 15
ROUND_SECONDS = 1.0


def calls_per_second(clients, seconds):
    start = time.monotonic()
    for client in clients:
        print(start + seconds, file=client.stdin, flush=True)
    return sum(int(client.stdout.readline()) for client in clients) / (time.monotonic() - start)


def megabytes(processes):
    return sum(psutil.Process(p.pid).memory_full_info().pss for p in processes) / 1e6


def measure(report, folder, title, path, feeds, least_throughput, most_memory=None):
    np.savez(folder / "feeds.npz", **feeds)
    np.savez(folder / "expected.npz", *onnx_models.in_process(path).run(None, feeds))
    command = [sys.executable, "-m", "benchmarks.throughput_client", path]
    command += [folder / "feeds.npz", folder / "expected.npz"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}

    def start(stack, *address):
        clients = [
            stack.enter_context(subprocess.Popen([*command, *address], **pipes))
            for _ in range(CLIENTS)
        ]
        calls_per_second(clients, 0)
        calls_per_second(clients, ROUND_SECONDS)
        return clients

    # PSS splits shared libraries among all who map them, so each side is weighed without the other.
    with ExitStack() as stack:
        private_memory = megabytes(start(stack))
    with Driver(folder) as driver, ExitStack() as stack:
        sharing = start(stack, driver.address)
        driver.await_spare()
        shared_memory = megabytes([*sharing, *driver.processes()])
        private = start(stack)
        rounds = [
            [calls_per_second(side, ROUND_SECONDS) for side in (sharing, private)]
            for _ in range(ROUNDS)
        ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    report.heading(f"{CLIENTS} processes on {title}, against private copies")
    report.row(
        "throughput", ours / theirs, f"{ours:.0f} and {theirs:.0f} calls/s", None, least_throughput
    )
    detail = f"{shared_memory:.0f} and {private_memory:.0f} MB"
    report.row("total PSS", shared_memory / private_memory, detail, most_memory)


def eight_clients(report, folder):
    measure(report, folder, "MiniLM", real_models.minilm(), real_models.minilm_feeds(), 0.9, 0.5)
    if real_models.SILERO.exists():
        measure(report, folder, "silero", real_models.SILERO, real_models.silero_feeds(), 0.6)
