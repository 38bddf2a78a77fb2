"""How quickly faults are overcome, and what an idle driver costs."""

import os
import statistics
import time
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import psutil

import nnburst
from nnburst.cli.timing import compare
from tests.support import onnx_models
from tests.support.drivers import Driver, client, cpu_seconds, shm_entries, suspended
from tests.support.waiting import eventually

from .latency import relu

TRIALS = 20
IDLE_SECONDS = 10
TIMEOUT = 0.05


def seconds_taken(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def worst(report, label, seconds, at_most):
    detail = f"median {1000 * statistics.median(seconds):.1f} ms"
    report.row(label, 1000 * max(seconds), detail, at_most)


def recovery(report, driver, path, feeds):
    with nnburst.load(path, address=driver.address) as model:
        for label, is_warm in ("at rest", True), ("kills back to back", False):
            times = []
            for _ in range(TRIALS):
                if is_warm:
                    driver.await_rest()
                driver.worker(path.stem).kill()
                times.append(seconds_taken(lambda: model.run(feeds)))
            worst(report, f"answer after SIGKILL, {label}", times, 500)


def timeouts(report, driver, path, feeds):
    for transport in "channel", "grpc":
        with nnburst.load(path, address=driver.address, transport=transport) as model:
            driver.await_rest()

            def time_out(model=model):
                with suppress(nnburst.MissedDeadlineError):
                    model.run(feeds, timeout=TIMEOUT)
                    raise AssertionError("a stopped worker answered")

            worker = driver.worker(path.stem)
            for label, victims in ("worker", [worker]), ("both", [worker, driver.process]):
                late = []
                for trial in range(TRIALS):
                    model.run(feeds)
                    with ExitStack() as stack:
                        for victim in victims:
                            stack.enter_context(suspended(victim))
                        # A second call finds no open burst, and so waits for the daemon.
                        late += [seconds_taken(time_out) - TIMEOUT for _ in range(1 + trial % 2)]
                worst(report, f"past the deadline, {transport}, {label} stopped", late, 20)


def reclaiming(report, driver, path, feeds):
    times = []
    script = (
        "call = nnburst.load(sys.argv[1], address=sys.argv[2]).bind(); call.run(); input('\\n')"
    )
    for _ in range(TRIALS // 2):
        before = shm_entries()

        def is_clean(before=before):
            pools = {name for name in shm_entries() - before if "worker" not in name}
            return not pools and not driver.status()["models"]

        with client(script, path, driver.address) as victim:
            victim.stdout.readline()
            victim.kill()
            times.append(seconds_taken(lambda: eventually(is_clean)))
    worst(report, "all reclaimed after a client's SIGKILL", times, 2000)


def idling(report, driver, path, feeds):
    with ExitStack() as stack:
        for transport, threads in ("channel", None), ("grpc", 1):
            model = nnburst.load(path, address=driver.address, transport=transport, threads=threads)
            stack.enter_context(model).run(feeds)
        driver.await_rest()
        pids = [process.pid for process in (psutil.Process(), *driver.processes())]
        before = sum(map(cpu_seconds, pids))
        time.sleep(IDLE_SECONDS)
        used = 100 * (sum(map(cpu_seconds, pids)) - before) / IDLE_SECONDS
    report.heading("Idle, with two models and their bursts open")
    report.row("percent of a core, all processes", used, at_most=1)


def alternating(report, driver, folder):
    with ExitStack() as stack:
        calls = {}
        for width in 1000, 1001, 1002:  # Wide enough for each engine to use all its threads.
            x, weights = np.ones((4096, width), np.float32), np.ones((width, width), np.float32)
            ends = [onnx_models.value("x", x.shape)], [onnx_models.value("y", x.shape)]
            nodes = [onnx_models.node("MatMul", ["x", "w"], ["y"])]
            path = onnx_models.save(onnx_models.build(nodes, *ends, w=weights), folder / str(width))
            model = nnburst.load(path, address=driver.address, threads=os.cpu_count())
            calls[width] = partial(stack.enter_context(model).run, x)
            assert (calls[width]()["y"] == width).all()
        driver.await_rest()
        alone = list(calls.values())
        found = compare({**calls, "chain": lambda: [call() for call in alone]}, 1.0)
    chain, total = found.pop("chain").median_us, sum(f.median_us for f in found.values())
    report.heading("Three models in turn")
    report.row("of the sum of their times alone", chain / total, f"{chain / 1000:.1f} ms", 1.25)


def faults(report, folder):
    path, feeds = relu(folder, 64)
    with Driver(folder) as driver:
        report.heading("Faults: the worst of all trials, in ms")
        for measure in recovery, timeouts, reclaiming, idling:
            measure(report, driver, path, feeds)
        alternating(report, driver, folder)
