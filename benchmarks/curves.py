"""Throughput against the number of clients. It writes build/throughput-CORES.csv for chart.py."""

import csv
import os
from contextlib import ExitStack

import numpy as np

from tests.support import networks, onnx_models, real_models
from tests.support.drivers import ROOT, Driver

from .scaling import BOUND, COPYING, start_clients, tell, timed_round

WAYS = "private", "IO binding", COPYING, BOUND
ROUNDS, SECONDS = 5, 0.2


def cases(folder):
    """Yields a title, a path, inputs and `max_batch`."""
    for title, width, layers, max_batch in (
        ("Small MLP", 256, 3, 1),
        ("Wide MLP, batched", 1024, 4, 64),
    ):
        path = onnx_models.save(networks.mlp(width, layers), folder / f"mlp{width}.onnx")
        x = np.random.default_rng(0).normal(size=(1, width)).astype(np.float32)
        yield title, path, {"x": x}, max_batch
    if real_models.SILERO.exists():
        yield "silero VAD", real_models.SILERO, real_models.silero_feeds(), 1


def throughput_by_clients(report, folder):
    cores, rows = len(os.sched_getaffinity(0)), []
    counts = [2**n for n in range(max(16, 4 * cores).bit_length())]
    with Driver(folder) as driver, ExitStack() as stack:
        everyone = start_clients(stack, driver, counts[-1])
        for title, path, feeds, max_batch in cases(folder):
            np.savez(feeds_path := str(folder / "feeds.npz"), **feeds)
            for count in counts:
                # Private copies of a model that gains from threads divide the cores among them.
                # Their threads spin, which disturbs the rounds of a lone client of the driver.
                threads = max(1, cores // count) if max_batch > 1 else 1
                tell(clients := everyone[:count], "load", str(path), feeds_path, max_batch, threads)
                _, *rounds = (
                    [timed_round(clients, way, SECONDS)[0].sum() for way in WAYS]
                    for _ in range(1 + ROUNDS)
                )
                tell(clients, "close")
                report.heading(f"{title}, {count} clients, of private copies with IO binding")
                spreads = np.percentile(rounds, (0, 50, 100), axis=0).round().astype(int).T
                for way, (least, median, most) in zip(WAYS, spreads, strict=True):
                    rows.append((cores, title, count, way, median, least, most))
                    report.row(way, median / spreads[1][1], f"{least} to {most} calls/s")
    (ROOT / "build").mkdir(exist_ok=True)
    with open(ROOT / f"build/throughput-{cores}.csv", "w") as file:
        header = "cores", "model", "clients", "way", "median", "least", "most"
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
