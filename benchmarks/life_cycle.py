"""What a shared object's life cycle costs: a second run, an update, and a tight budget."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import psutil

import nnburst
from nnburst.cli.timing import compare
from tests.support.drivers import ROOT, Driver, cli

from .budget_client import MEGABYTES, MODELS, share_all
from .rounds import start_clients

BUDGET_MEGABYTES = 1500
BUDGET_SECONDS = float(os.environ.get("BUDGET_SECONDS", 300))


def second_run(report, folder):
    environment = os.environ | {"XDG_RUNTIME_DIR": str(folder)}
    command, seconds = [sys.executable, ROOT / "examples/search.py", "a river"], []
    try:
        for run in range(6):
            (directory := folder / str(run)).mkdir()
            began = time.monotonic()
            subprocess.run(
                command,
                env=environment,
                cwd=directory,
                input=b"a stream",
                capture_output=True,
                check=True,
            )
            seconds.append(time.monotonic() - began)
    finally:
        cli("stop", env=environment)
    first, later = seconds[0], np.median(seconds[1:])
    report.heading("A tool that embeds one query with MiniLM and `keep`, from new directories")
    report.row("a later run, of the first", later / first, f"{later:.2f} and {first:.1f} s", 0.1)


def atari_policy():
    """1.7 million parameters."""
    from torch import nn

    sizes = (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)
    layers = [layer for size in sizes for layer in (nn.Conv2d(*size), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 18))


def updates(report, folder):
    state, own = atari_policy().state_dict(), atari_policy()
    with Driver(folder) as driver:
        nnburst.publish("policy", factory=atari_policy, address=driver.address)
        driver.await_rest()
        calls = {
            "own": partial(own.load_state_dict, state),
            "ours": partial(nnburst.update, "policy", state, address=driver.address),
        }
        theirs, ours = (side.median_us / 1e3 for side in compare(calls, 3).values())
        with nnburst.share(name="policy", address=driver.address) as policy:
            assert all((value == state[key]).all() for key, value in policy.state_dict().items())
    report.heading("`update` of a shared module of 1.7 million parameters")
    detail = f"{ours:.2f} ms; load_state_dict takes {theirs:.2f} ms"
    report.row("ms more than twice load_state_dict", ours - 2 * theirs, detail, 1)


def megabytes_of_workers(driver):
    total = 0
    for worker in psutil.Process(driver.process.pid).children():
        with suppress(psutil.Error):
            total += worker.memory_info().rss * ("template" not in " ".join(worker.cmdline()))
    return total / 1e6


def tight_budget(report, folder):
    with Driver(folder, "--memory", f"{BUDGET_MEGABYTES}M") as driver, ExitStack() as stack:
        models = share_all(driver.address)
        one = max(row["memory_bytes"] for row in driver.status()["models"]) / 1e6
        clients = start_clients(stack, 8, "benchmarks.budget_client", driver.address)
        end, peak = time.monotonic() + BUDGET_SECONDS, 0
        for client in clients:
            print(end, file=client.stdin, flush=True)
        while time.monotonic() < end:
            peak = max(peak, megabytes_of_workers(driver))
            time.sleep(0.02)
        counts = [int(client.stdout.readline()) for client in clients]  # A failure ends a client.
        loads = driver.log.read_text().count("is unloaded")
        del models
    report.heading(
        f"{MODELS} objects of {MEGABYTES} MB in {BUDGET_MEGABYTES} MB, called at random by 8 "
        f"clients: {sum(counts)} calls, {loads} unloadings"
    )
    report.row(
        "peak RSS, of the budget and one", peak / (BUDGET_MEGABYTES + one), f"{peak:.0f} MB", 1
    )
    report.row("the slowest client, of the mean", min(counts) / np.mean(counts))
