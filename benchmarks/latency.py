"""One client's latency, beside the engine in its own process."""

import asyncio
import itertools
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import grpc
import numpy as np

import nnburst
from nnburst.cli.engines import in_process
from nnburst.cli.timing import Latency, compare
from tests.support import onnx_models, real_models
from tests.support.drivers import ROOT, Driver

from .io_binding import bound_in_process

SECONDS = float(os.environ.get("SECONDS_EACH", "2"))
GAP = 0.002
LARGE = 6 * 2**20 // 4


def relu(folder, count):
    path = onnx_models.save(onnx_models.relu([count]), folder / f"relu{count}.onnx")
    return path, {"x": np.random.default_rng(0).normal(size=count).astype(np.float32)}


def calls_on(model, path, feeds):
    """The three ways to run, after checking that they agree."""
    session = onnx_models.in_process(path)
    call = model.bind({name: array.shape for name, array in feeds.items()})
    for name, array in feeds.items():
        call.inputs[name][...] = array
    call.run()
    copied = model.run(feeds)
    for spec, expected in zip(model.outputs, session.run(None, feeds), strict=True):
        np.testing.assert_array_equal(call.outputs[spec.name], expected)
        np.testing.assert_array_equal(copied[spec.name], expected)
    return {
        "in-process": partial(session.run, None, feeds),
        "call.run()": call.run,
        "model.run()": partial(model.run, feeds),
    }


def measure(report, folder, title, path, feeds, targets, paced_targets=(None, None)):
    with (
        Driver(folder, "--metrics=127.0.0.1:0") as driver,
        nnburst.load(path, address=driver.address, threads=1) as model,
    ):
        calls = calls_on(model, path, feeds)
        calls["bound"] = bound_in_process(onnx_models.in_process(path), feeds)
        np.testing.assert_equal(calls["bound"](), calls["in-process"]())
        driver.await_rest()
        for pace, gap, limits in ("back to back", 0, targets), ("2 ms apart", GAP, paced_targets):
            found = compare(calls, SECONDS, gap)
            base, bound = found.pop("in-process"), found.pop("bound")
            report.heading(f"{title}, {pace}: in-process {figures(base)}")
            for (name, latency), limit in zip(found.items(), limits, strict=True):
                report.row(name, latency.median_us / base.median_us, figures(latency), limit)
            report.row("in-process IO binding", bound.median_us / base.median_us, figures(bound))


@contextmanager
def one_core():
    """Pins this thread, and so the driver that it starts."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def channel(report, folder):
    measure(report, folder, "Relu over 64 floats", *relu(folder, 64), (0.7, 1.0), (2.5, None))
    with one_core():
        measure(report, folder, "The same on one core", *relu(folder, 64), (2.5, 3.5))
    if real_models.SILERO.exists():
        silero = real_models.SILERO, real_models.silero_feeds()
        measure(report, folder, "silero VAD", *silero, (1.25, 1.3), (1.1, None))
    else:
        report.heading(f"Skipped: {real_models.SILERO} is missing")
    measure(report, folder, "Relu over 1 MB", *relu(folder, 2**18), (None, None), (1.1, None))
    measure(report, folder, "Relu over 6 MB", *relu(folder, LARGE), (1.25, 3.5))


def new_shapes(report, folder):
    """No shape comes again within 4,096 calls, which is more than any cache of them holds."""
    path = onnx_models.save(onnx_models.relu(["rows", "columns"]), folder / "open.onnx")
    random, session = np.random.default_rng(0), onnx_models.in_process(path)
    shapes = random.permutation(list(itertools.product(range(1, 65), repeat=2)))
    feeds = [{"x": random.normal(size=shape).astype(np.float32)} for shape in shapes]
    with Driver(folder) as driver, nnburst.load(path, address=driver.address) as model:
        for given in feeds:
            np.testing.assert_array_equal(model.run(given)["y"], session.run(None, given)[0])
        ours, theirs = itertools.cycle(feeds), itertools.cycle(feeds)
        calls = {
            "own": lambda: session.run(None, next(theirs)),
            "ours": lambda: model.run(next(ours)),
        }
        driver.await_rest()
        own, found = compare(calls, SECONDS).values()
    report.heading(f"Relu with a new shape in every call: in-process {figures(own)}")
    report.row("model.run()", found.median_us / own.median_us, figures(found), 4)


def sizes(report, folder):
    """The model reads one element, so all that could grow with the input is the transport."""
    ends = [onnx_models.value("x", ["n"])], [onnx_models.value("y", [])]
    nodes = [onnx_models.node("Gather", ["x", "first"], ["y"])]
    path = onnx_models.save(onnx_models.build(nodes, *ends, first=np.int64(0)), folder / "first")
    counts, calls = {"256 B": 64, "6 MB": LARGE, "96 MB": 16 * LARGE}, {}
    with Driver(folder) as driver, nnburst.load(path, address=driver.address, threads=1) as model:
        for size, count in counts.items():
            feeds = {"x": nnburst.empty(count)}
            feeds["x"][...] = count
            calls |= {(size, way): call for way, call in calls_on(model, path, feeds).items()}
        driver.await_rest()
        found = compare(calls, SECONDS / 2)
    report.heading("Inputs that are written in place: latency, of that with 256 B")
    for size in list(counts)[1:]:
        for way in "call.run()", "model.run()":
            ours, small = found[size, way].median_us, found["256 B", way].median_us
            added = ours - found[size, "in-process"].median_us
            report.row(f"{way}, {size}", ours / small, f"{added:+.1f} µs on in-process", 1.25)


def litert(report, folder):
    if not (path := real_models.KWS).exists():
        report.heading(f"Skipped: {path} is missing")
        return
    feeds = real_models.kws_feeds()
    with Driver(folder) as driver, nnburst.load(path, address=driver.address, threads=1) as model:
        calls = {"own": in_process(str(path), "cpu", 1, feeds), "ours": partial(model.run, feeds)}
        np.testing.assert_equal(list(calls["ours"]().values()), calls["own"]())
        driver.await_rest()
        own, ours = compare(calls, SECONDS).values()
    report.heading(f"kws_ref_model.tflite, back to back: in-process {figures(own)}")
    report.row("model.run()", ours.median_us / own.median_us, figures(ours), 1.25)


def awaited(report, folder):
    path, feeds = relu(folder, 64)

    async def time_awaits(call):
        times = []
        for _ in range(2000):
            before = time.perf_counter_ns()
            await call()
            times.append(time.perf_counter_ns() - before)
        return times

    with (
        Driver(folder, "--metrics=127.0.0.1:0") as driver,
        nnburst.load(path, address=driver.address, threads=1) as model,
    ):
        own, call = calls_on(model, path, feeds)["in-process"], model.bind()
        np.testing.assert_array_equal(asyncio.run(model.run_async(feeds))["y"], own()[0])

        async def directly():
            own()

        sides = {
            "in-process": directly,
            "await call.run_async()": call.run_async,
            "await model.run_async()": partial(model.run_async, feeds),
        }
        driver.await_rest()
        rounds = [[asyncio.run(time_awaits(side)) for side in sides.values()] for _ in range(20)]
    base, *found = (
        Latency(*np.percentile(times, (50, 99)) / 1000) for times in zip(*rounds, strict=True)
    )
    report.heading(f"Relu over 64 floats, in a coroutine: in-process {figures(base)}")
    for name, latency in zip(list(sides)[1:], found, strict=True):
        report.row(name, latency.median_us / base.median_us, figures(latency), 5)


@contextmanager
def bare_echo(folder):
    target = f"unix:{folder}/echo.sock"
    command = [sys.executable, "-m", "benchmarks.echo_server", target]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT),
        grpc.insecure_channel(target, [("grpc.enable_retries", 0)]) as bare,
    ):
        echo = bare.unary_unary("/Echo/echo", _registered_method=True)
        echo(b"x", wait_for_ready=True, timeout=30)
        yield partial(echo, b"x")


def over_grpc(report, folder):
    path, feeds = relu(folder, 64)
    with (
        bare_echo(folder) as echo,
        Driver(folder) as driver,
        nnburst.load(path, address=driver.address, threads=1, transport="grpc") as model,
    ):
        burst = calls_on(model, path, feeds)["call.run()"]
        driver.await_rest()
        found = compare({"echo": echo, "burst": burst}, SECONDS)
    report.heading(f"IBurst over gRPC: a bare echo takes {figures(found['echo'])}")
    ratio = found["burst"].median_us / found["echo"].median_us
    report.row("Relu over 64 floats", ratio, figures(found["burst"]), at_most=1.5)


def figures(latency):
    return f"median {latency.median_us:.1f} µs, p99 {latency.p99_us:.1f} µs"
