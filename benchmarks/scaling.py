"""Throughput of many clients, as a multiple of as many private copies with one thread each.

ROUNDS sets the number of rounds, and MODELS is a pattern for the titles of the models to run.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np

from tests.support import networks, onnx_models, real_models
from tests.support.drivers import ROOT, Driver

from .core_profile import CoreProfile
from .latency import relu
from .rounds import BIN_EDGES

ROUNDS = int(os.environ.get("ROUNDS", "7"))
SECONDS = 0.5
BOUND, COPYING = "call.run()", "model.run()"


def tell(clients, *command):
    for client in clients:
        print(json.dumps(command), file=client.stdin, flush=True)
    return [json.loads(client.stdout.readline()) for client in clients]


def timed_round(clients, way, length=SECONDS):
    """Returns the calls per second of each client, and a histogram of all their times."""
    start = time.monotonic() + 0.01 + 0.001 * len(clients)
    counts, seconds, histograms = zip(
        *tell(clients, "call", way, start, start + length), strict=True
    )
    return np.array(counts) / np.maximum(seconds, length), np.sum(histograms, axis=0)


def measure(report, driver, clients, title, targets):
    ways = "private", *targets
    profiles = {way: CoreProfile(driver, clients) for way in ways}

    def profiled_round(way):
        with profiles[way].watching():
            return timed_round(clients, way)

    def show_profile(way):
        calls = sum(found[way][1].sum() for found in rounds)
        rate = statistics.median(found[way][0].sum() for found in rounds)
        cores = min(len(clients), len(os.sched_getaffinity(0)))
        report.row(
            "  µs of a core for each call", cores / rate * 1e6, profiles[way].describe(calls)
        )

    for way in ways:
        timed_round(clients, way)
    rounds = [{way: profiled_round(way) for way in ways} for _ in range(ROUNDS)]
    private = statistics.median(found["private"][0].sum() for found in rounds)
    report.heading(f"{title}, {len(clients)} clients: private copies make {private:.0f} calls/s")
    show_profile("private")
    for way, target in targets.items():
        ratios = sorted(found[way][0].sum() / found["private"][0].sum() for found in rounds)
        rates = np.mean([found[way][0] for found in rounds], axis=0)
        histogram = np.sum([found[way][1] for found in rounds], axis=0)
        p99 = BIN_EDGES[1 + np.searchsorted(histogram.cumsum(), 0.99 * histogram.sum())]
        spread = f"rounds from {ratios[0]:.2f} to {ratios[-1]:.2f}"
        report.row(way, statistics.median(ratios), spread, at_least=target)
        report.row("  p99, of the mean", p99 * rates.mean(), f"{p99 * 1e6:.0f} µs", at_most=6)
        report.row("  slowest client, of the average", rates.min() / rates.mean(), at_least=0.5)
        show_profile(way)


def start_clients(stack, driver, count):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    command = [sys.executable, "-m", "benchmarks.scaling_client", driver.address]
    return [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)]


def cases(folder, cores):
    """Yields a title, a path or what downloads it, inputs, and targets by number of clients."""
    mlp = onnx_models.save(networks.mlp(), folder / "mlp.onnx")
    feeds = {"x": np.random.default_rng(0).normal(size=(1, 256)).astype(np.float32)}
    both = {BOUND: 0.85, COPYING: 0.7}
    yield "MLP", mlp, feeds, {max(1, cores // 2): {BOUND: 0.7}, cores: both, 4 * cores: both}
    both = {BOUND: 0.9, COPYING: 0.85}
    yield "silero", real_models.SILERO, real_models.silero_feeds(), {cores: both, 4 * cores: both}
    yield "Relu over 1 MB", *relu(folder, 2**18), {cores: {BOUND: 0.9}}
    yield "Relu over 64 floats", *relu(folder, 64), {cores: {BOUND: 0.6}}
    yield "kws_ref_model.tflite", real_models.KWS, real_models.kws_feeds(), {cores: {COPYING: 0.75}}
    yield "MiniLM", real_models.minilm, real_models.minilm_feeds(), {cores: {COPYING: 0.85}}


def against_private_copies(report, folder, prefix=()):
    """Every model is loaded with default settings."""
    cores = len(os.sched_getaffinity(0))
    with Driver(folder, "--metrics=127.0.0.1:0", prefix=prefix) as driver, ExitStack() as stack:
        clients = start_clients(stack, driver, 4 * cores)
        driver.status()  # The first one probes the devices.
        for title, path, feeds, counts in cases(folder, cores):
            if not re.search(os.environ.get("MODELS", ""), title):
                continue
            if not os.path.exists(path := path() if callable(path) else path):
                report.heading(f"Skipped: {path} is missing")
                continue
            np.savez(feeds_path := str(folder / "feeds.npz"), **feeds)
            tell(clients[: max(counts)], "load", str(path), feeds_path)
            driver.await_rest()
            for count, targets in counts.items():
                measure(report, driver, clients[:count], title, targets)
            tell(clients[: max(counts)], "close")


def from_another_session(report, folder):
    """With autogroup scheduling, the driver is then in another group than its clients."""
    against_private_copies(report, folder, prefix=["setsid"])
