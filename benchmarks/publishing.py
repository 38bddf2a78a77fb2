"""Names that change under their callers, and models that are unloaded while they are idle."""

import json
import random
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import onnxruntime
import psutil
from onnx import numpy_helper

import nnburst
from tests.support import networks, onnx_models, real_models
from tests.support.drivers import ROOT, Driver
from tests.support.waiting import eventually

NAME = "policy"
PHASES = USUAL, UPDATING, LOADING = 1, 2, 3


@contextmanager
def followers(driver, folder, count, width, pause=0):
    """Yields the numbers that they read, and a list that gets their reports at the end."""
    state, reports = np.memmap(folder / "state", np.int64, "w+", shape=2), []
    command = [sys.executable, "-m", "benchmarks.following_client", driver.address, NAME]
    command += [str(width), str(pause), state.filename]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    clients = [subprocess.Popen(command, **pipes) for _ in range(count)]
    try:
        for client in clients:
            client.stdout.readline()
        yield state, reports
    finally:
        reports += (json.loads(client.communicate()[0]) for client in clients)


def timed(work, *arguments, **keywords):
    began = time.perf_counter()
    result = work(*arguments, **keywords)  # Freeing it is not timed.
    seconds = time.perf_counter() - began
    del result
    return seconds


def paced(work):
    """The times of five runs, ten a second."""
    times = []
    for _ in range(5):
        times.append(timed(work))
        time.sleep(max(0, 0.1 - times[-1]))
    return times


def thousand_changes(report, folder, changes=1000):
    # Large enough for a leaked version to show.
    width, chance, kills, footprints = 1 << 14, random.Random(0), 0, []

    def footprint():
        eventually(lambda: len(driver.status()["models"]) == 1)
        driver.await_rest()
        processes = driver.processes()
        megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
        return megabytes, sum(process.num_fds() for process in processes)

    def publish(number):
        onnx_models.save(onnx_models.two_layers(number, width), folder / "policy.onnx")
        nnburst.publish(NAME, folder / "policy.onnx", address=driver.address)

    with Driver(folder) as driver:
        publish(1)
        with followers(driver, folder, 8, width) as (state, seen):
            for number in range(2, changes + 2):
                if chance.random() < 0.02:
                    with suppress(psutil.NoSuchProcess):
                        chance.choice(driver.processes()[1:]).kill()
                        kills += 1
                if chance.random() < 0.5:
                    publish(number)
                else:
                    weights = onnx_models.layer_weights(number, width)
                    nnburst.update(NAME, weights, address=driver.address)
                state[0] = number
                if number % (changes // 10) == 1:
                    footprints.append(footprint())
    calls, failed, wrong = (sum(one[key] for one in seen) for key in ("calls", "failed", "wrong"))
    report.heading(f"{changes} publishes and updates, {kills} killed workers, and {calls} calls")
    report.row("failed calls", failed, at_most=0)
    report.row("mixed or outdated answers", wrong, at_most=0)
    for label, series in zip(
        ("PSS, MB", "descriptors"), zip(*footprints, strict=True), strict=True
    ):
        growth = statistics.median(series[-3:]) / statistics.median(series[:3])
        detail = " ".join(f"{figure:.0f}" for figure in series)
        report.row(f"{label}: the end, of the start", growth, detail, at_most=1.05)


def updates(report, folder):
    path = onnx_models.save(mlp := networks.mlp(1024, 4), folder / "mlp.onnx")
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in mlp.graph.initializer}
    report.heading("Updating every weight of a 1024-wide, 4-layer MLP, ten times a second")
    for count, pause in (0, 0), (1, 0), (8, 0.005), (8, 0):
        with Driver(folder) as driver:
            nnburst.publish(NAME, path, address=driver.address)
            driver.await_rest()
            with followers(driver, folder, count, 1024, pause) as (state, seen):
                ours, theirs = [], []
                for _ in range(8):
                    state[1] = USUAL
                    time.sleep(0.5)
                    state[1] = UPDATING
                    ours += paced(partial(nnburst.update, NAME, weights, address=driver.address))
                    state[1] = LOADING
                    theirs += paced(partial(onnxruntime.InferenceSession, path))
        assert not any(one["failed"] for one in seen)
        who = f"{count} callers" + (f", {pause * 1000:.0f} ms apart" if pause else "")
        update, load = statistics.median(ours), statistics.median(theirs)
        detail = f"{update * 1000:.0f} ms and {load * 1000:.0f} ms"
        report.row(f"{who}: of a load in-process", update / load, detail, at_most=2)
        if count:
            usual, during, beside = (
                np.percentile([t for one in seen for t in one["latencies"][str(phase)]], 99)
                for phase in PHASES
            )
            detail = f"{during * 1000:.1f} ms and {usual * 1000:.1f} ms"
            report.row("    their p99, of the usual", during / usual, detail, at_most=5)
            report.row("    the same beside the in-process loads", beside / usual)


def waking(report, folder):
    ids = np.ones((1, 16), np.int64)
    cases = {
        "Relu": (
            onnx_models.save(onnx_models.relu(), folder / "relu.onnx"),
            np.ones(64, np.float32),
        ),
        "MLP, 17 MB": (
            onnx_models.save(networks.mlp(1024, 4), folder / "mlp.onnx"),
            np.ones((1, 1024), np.float32),
        ),
        "MiniLM, 90 MB": (
            real_models.minilm(),
            dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ids),
        ),
    }
    report.heading("The first call after an idle unload, of a first load")
    for title, (path, feeds) in cases.items():
        loads, calls = [], []
        for _ in range(7):
            with Driver(folder, "--idle-unload", "0.5") as driver:
                driver.await_rest()
                began = time.perf_counter()
                with nnburst.load(path, address=driver.address) as model:
                    loads.append(time.perf_counter() - began)
                    model.run(feeds)
                    eventually(lambda: driver.status()["models"][0]["state"] == "unloaded")
                    time.sleep(1)  # A call on an idle model comes long after its unloading.
                    driver.await_rest()
                    calls.append(timed(model.run, feeds))
        call, load = statistics.median(calls), statistics.median(loads)
        report.row(
            title, call / load, f"{call * 1000:.0f} ms and {load * 1000:.0f} ms", at_most=1.5
        )
