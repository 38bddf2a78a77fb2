"""Modules on a GPU, more of them than fit, new weights in place, and tensors that stay there."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import numpy as np

import nnburst
from nnburst.cli.timing import compare
from nnburst_server.daemon.supervision.gpus import read_gpus
from tests.support.drivers import Driver
from tests.support.waiting import PATIENCE

from .cuda import CLIENTS, save_resnet
from .gpu_sharing_client import GIGABYTES, MODELS, call_layers, share_layers
from .life_cycle import atari_policy
from .rounds import all_rates, calls_per_second, mean_batch, start_clients

CLIENT = "benchmarks.gpu_sharing_client"
BUDGET_GIGABYTES = 16
TURNS_SECONDS = float(os.environ.get("BUDGET_SECONDS", 120))


def modules(report, folder):
    save_resnet(folder)
    with Driver(folder) as driver, ExitStack() as stack:
        ways = [], ["module"], ["graphs"]
        with ThreadPoolExecutor(3) as threads:
            start = partial(start_clients, stack, *CLIENTS, folder, driver.address)
            sides = list(threads.map(lambda how: start(*how), ways))
        for side in sides:
            calls_per_second(side, 2)
        exported, *rates = all_rates(*sides, rounds=3)
        means = [mean_batch(driver, name) for name in ("module", "graphs")]
        assert not driver.model("graphs")["eager_reason"]
    report.heading(f"15 clients of ResNet-18: its export makes {np.median(exported):.0f} images/s")
    for label, own, mean, target in zip(
        ("eager", "cuda_graphs"), rates, means, (0.45, 0.8), strict=True
    ):
        detail = f"{np.median(own):.0f} images/s in batches of {mean:.1f}"
        report.row(f"shared, {label}", np.median(own / exported), detail, at_least=target)


def used_bytes():
    gpu = next(iter(read_gpus(with_processes=False).values()))
    return gpu.total - gpu.free


def seconds_of(work, *args):
    began = time.monotonic()
    work(*args)
    return time.monotonic() - began


def bare_copy_seconds(size):
    import torch

    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return min(seconds_of(host.cuda) for _ in range(3))


def end_model(driver, models, number):
    """Returns when its worker has gone. Until then it holds up NVIDIA's driver."""
    worker = driver.worker(f"layers{number}")
    nnburst.release(models[number])
    worker.wait(PATIENCE)


def turns(report, folder):
    with Driver(folder, f"--gpu-memory={BUDGET_GIGABYTES}G") as driver, ExitStack() as stack:
        before, peak = used_bytes(), [0]

        def watch(future):
            while not future.done():
                peak[0] = max(peak[0], used_bytes() - before)
                time.sleep(0.005)
            return future.result()

        with ThreadPoolExecutor(MODELS) as threads:
            building = [threads.submit(share_layers, driver.address, n) for n in range(MODELS)]
            models = list(map(watch, building))
            clients = watch(
                threads.submit(start_clients, stack, 8, CLIENT, driver.address, "turns")
            )
            end = time.monotonic() + TURNS_SECONDS
            for client in clients:
                print(end, file=client.stdin, flush=True)
            # A wrong answer ends a client.
            counts = [int(watch(threads.submit(client.stdout.readline))) for client in clients]
        rows = driver.status()["models"]
        switches = [seconds_of(call_layers, models[n % MODELS], n % MODELS) for n in range(12)][4:]
        for client in clients:
            client.stdin.close()
            client.wait()
        known_wakes = {row["name"]: row["wakes"] for row in driver.status()["models"]}
        # With those that are awake gone, a wake needs no sleep.
        end_model(driver, models, 2)
        wakes = []
        for last, n in pairwise((3, 4, 5, 6, 7, 0, 1)):
            end_model(driver, models, last)
            first, second = (seconds_of(call_layers, models[n], n) for _ in range(2))
            assert driver.model(f"layers{n}")["wakes"] > known_wakes[f"layers{n}"]
            wakes.append(first - second)
    bare = bare_copy_seconds(GIGABYTES * 10**9)
    report.heading(
        f"{MODELS} models of {GIGABYTES} GB in {BUDGET_GIGABYTES} GB, 8 clients at random: "
        f"{sum(counts)} calls, {sum(row['wakes'] for row in rows)} wakes"
    )
    report.row("the GPU's peak, of the budget", peak[0] / BUDGET_GIGABYTES / 1e9, "", 1)
    report.row("the slowest client, of the mean", min(counts) / np.mean(counts))
    detail = f"that takes {1e3 * bare:.0f} ms; the slowest {max(wakes) / bare:.2f}"
    report.row("a wake, of a bare copy", np.median(wakes) / bare, detail, 1.5)
    report.row("with another's sleep before it", np.median(switches) / bare)


def actors_round(actors, seconds, meanwhile):
    end = time.monotonic() + seconds
    for actor in actors:
        print(end, file=actor.stdin, flush=True)
    while time.monotonic() < end:
        began = time.monotonic()
        meanwhile()
        time.sleep(max(0, began + 0.1 - time.monotonic()))
    counts, tails = zip(
        *(map(float, actor.stdout.readline().split()) for actor in actors), strict=True
    )
    return sum(counts) / seconds, np.median(tails)


def updates(report, folder):
    import torch

    policy = atari_policy().eval().requires_grad_(False)
    policy[-1].weight[0], policy[-1].bias[0] = 0, 1  # Its first score is its version.
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(policy, (torch.zeros(2, 4, 84, 84),), dynamic_shapes=shapes)
    torch.export.save(program, folder / "policy.pt2")
    times = {"cpu": [], "cuda": []}
    states = {
        place: {k: v.to(place, copy=True) for k, v in policy.state_dict().items()}
        for place in times
    }
    with Driver(folder) as driver, ExitStack() as stack:
        at, versions = {"address": driver.address}, [1]
        nnburst.publish("policy", folder / "policy.pt2", device="cuda", max_batch=16, **at)

        def update(place):
            versions.append(versions[-1] + 1)
            states[place]["9.bias"][0] = versions[-1]
            times[place].append(seconds_of(partial(nnburst.update, "policy", states[place], **at)))

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", CLIENT, driver.address, "actor"]
        actors = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(15)]
        for actor in actors:
            stack.callback(actor.stdin.close)
        for _ in range(2):
            actors_round(actors, 1.5, int)
        ways = int, partial(update, "cpu"), partial(update, "cuda")
        usual, *busy = np.median(
            [[actors_round(actors, 1, way) for way in ways] for _ in range(3)], 0
        )
    report.heading(
        f"15 actors of an Atari policy: {usual[0]:.0f} calls/s, p99 {1e3 * usual[1]:.2f} ms"
    )
    for (place, seconds), (rate, tail) in zip(times.items(), busy, strict=True):
        report.row(f"ms for an update from {place}", 1e3 * np.median(seconds), "", 8)
        report.row("  throughput at ten a second", rate / usual[0], at_least=0.9)
        report.row("  p99, of the usual", tail / usual[1], "", 3)


def tensors(report, folder):
    import torch

    from .gpu_models import Doubling

    x = torch.rand(6_000_000, device="cuda")
    torch.export.save(torch.export.export(Doubling(), (x.cpu(),)), folder / "doubling.pt2")
    with Driver(folder) as driver, ExitStack() as stack:
        at = {"address": driver.address, "device": "cuda"}
        module = stack.enter_context(nnburst.share(Doubling, **at))
        model = stack.enter_context(nnburst.load(folder / "doubling.pt2", **at))
        ways = {"share": lambda: module(x), "load": lambda: model.run(x)["output"]}
        assert all(torch.equal(way(), 2 * x) for way in ways.values() for _ in range(3))
        found = compare(ways, 0.5)
    report.heading("Doubling 24 MB that lies on the GPU")
    for label, latency in found.items():
        report.row(f"ms through {label}", latency.median_us / 1e3, "", 1.5)
