"""Batches of nested rows, and queries beside a bulk call."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import nnburst
from tests.support.drivers import Driver

from .rounds import all_rates, mean_batch, start_clients
from .sharing_client import SENTENCES

CLIENT = "benchmarks.policy_client"
WORDS = "the river of a small town runs past old mills and under three stone bridges".split()  # noqa: SIM905


def policy(report, folder):
    report.heading("8 actors of an eager actor-critic MLP, against ready batches in-process")
    for kind in "arrays", "tensors":
        with Driver(folder) as driver, ExitStack() as stack:
            actors = start_clients(stack, 8, CLIENT, driver.address, kind)
            rows = round(mean_batch(driver, kind))
            ours, batches = all_rates(actors, start_clients(stack, 1, CLIENT, str(rows), kind))
            mean = mean_batch(driver, kind)
        detail = (
            f"{np.median(ours):.0f} rows/s in batches of {mean:.1f}; "
            f"a ready batch of {rows} takes {1e3 / np.median(batches):.2f} ms"
        )
        report.row(f"a dict of {kind}", np.median(ours / batches / rows), detail, at_least=0.7)


def timed(work, *args):
    began = time.monotonic()
    return work(*args), time.monotonic() - began


def bulk(report, folder):
    random = np.random.default_rng(0)
    documents = [" ".join(random.choice(WORDS, random.integers(10, 200))) for _ in range(1024)]
    with Driver(folder) as driver, ThreadPoolExecutor(1) as thread:

        def share(name):
            factory, *args = SENTENCES
            keywords = {"name": name, "batched": ["encode"], "address": driver.address}
            return nnburst.share(factory, args=args, **keywords)

        lone, indexer, searcher = map(share, ("lone", "busy", "busy"))
        lone.encode(documents[:1]), searcher.encode(["a query"])
        speeds = []
        for _ in range(3):
            (expected, whole), (found, cut) = (timed(m.encode, documents) for m in (lone, indexer))
            np.testing.assert_allclose(found, expected, atol=1e-5)
            speeds.append(whole / cut)
        indexing, waits = thread.submit(timed, indexer.encode, documents), []
        while not indexing.done():
            waits.append(timed(searcher.encode, ["a query"])[1])
        found, seconds = indexing.result()
        np.testing.assert_allclose(found, expected, atol=1e-5)
    report.heading(f"1,024 documents for MiniLM, which take {whole:.1f} s whole")
    report.row("speed in pieces, with no queries", statistics.median(speeds), at_least=0.9)
    detail = f"{max(waits):.2f} s of {seconds:.1f} s, in {len(waits)} queries"
    report.row("longest query, of the bulk call's time", max(waits) / whole, detail, 0.1)
