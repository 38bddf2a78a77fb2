"""Processes that share a model, beside as many with a copy each."""

from contextlib import ExitStack

import numpy as np
import psutil

from tests.support import onnx_models, real_models
from tests.support.drivers import Driver
from tests.support.onnx_models import node, value

from .rounds import median_rates, start_clients


def megabytes(processes):
    return sum(psutil.Process(p.pid).memory_full_info().pss for p in processes) / 1e6


def measure(report, folder, title, path, feeds, least_throughput, most_memory=None, batched=False):
    np.savez(folder / "feeds.npz", **feeds)
    np.savez(folder / "expected.npz", *onnx_models.in_process(path).run(None, feeds))
    count, max_batch = (16, "16") if batched else (8, "1")
    clients = count, "benchmarks.throughput_client", path, folder
    # PSS splits shared libraries among all who map them, so each side is weighed without the other.
    with ExitStack() as stack:
        private_memory = megabytes(start_clients(stack, *clients))
    with Driver(folder) as driver, ExitStack() as stack:
        sharing = start_clients(stack, *clients, driver.address, max_batch)
        driver.await_rest()
        shared_memory = megabytes([*sharing, *driver.processes()])
        ours, theirs = median_rates(sharing, start_clients(stack, *clients))
    report.heading(f"{count} processes on {title}, against private copies")
    detail = f"{ours:.0f} and {theirs:.0f} calls/s"
    report.row("throughput", ours / theirs, detail, at_least=least_throughput)
    detail = f"{shared_memory:.0f} and {private_memory:.0f} MB"
    report.row("total PSS", shared_memory / private_memory, detail, most_memory)


def eight_clients(report, folder):
    measure(report, folder, "MiniLM", real_models.minilm(), real_models.minilm_feeds(), 0.9, 0.5)
    if real_models.SILERO.exists():
        measure(report, folder, "silero", real_models.SILERO, real_models.silero_feeds(), 0.6)


def batched_policy(report, folder):
    random, nodes, weights = np.random.default_rng(0), [], {}
    for n in range(4):
        weights[f"w{n}"] = random.normal(0, 1 / 32, (1024, 1024)).astype(np.float32)
        weights[f"b{n}"] = random.normal(0, 0.1, 1024).astype(np.float32)
        nodes.append(node("Gemm", [f"x{n}", f"w{n}", f"b{n}"], [f"sum{n}"]))
        nodes.append(node("Tanh", [f"sum{n}"], [f"x{n + 1}"]))
    ends = [value("x0", ["n", 1024])], [value("x4", ["n", 1024])]
    path = onnx_models.save(onnx_models.build(nodes, *ends, **weights), folder / "policy.onnx")
    feeds = {"x0": random.normal(size=(1, 1024)).astype(np.float32)}
    measure(report, folder, "a 1024-wide, 4-layer MLP, batched", path, feeds, 2, batched=True)
