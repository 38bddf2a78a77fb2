"""`language_model`, beside private copies and beside its engine. Needs transformers 5.17."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from tests.support.drivers import ROOT, Driver

from .cuda import gpu_megabytes
from .language_client import CLIENTS, NEW_TOKENS, new_prompt, shared
from .rounds import calls_per_second, start_clients
from .throughput import megabytes

CLIENT = "benchmarks.language_client"


def tokens_per_second(sides, seconds, rounds=3):
    rates = [[calls_per_second(side, seconds) for side in sides] for _ in range(rounds)]
    return NEW_TOKENS * np.median(rates, axis=0)


def first_token_seconds(model, seconds):
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        prompt, start = new_prompt(), time.monotonic()
        next(stream := model.stream(prompt, max_new_tokens=NEW_TOKENS))
        times.append(time.monotonic() - start)
        stream.close()
        time.sleep(random.uniform(2, 3) * min(times))  # Until its last step has surely ended.
    return times


def report_first_token(report, model, others, seconds):
    idle = first_token_seconds(model, seconds / 2)
    with ThreadPoolExecutor() as threads:
        streaming = threads.submit(calls_per_second, others, seconds)
        busy = first_token_seconds(model, seconds)
        streaming.result()
    (busy, slow), idle = 1e3 * np.percentile(busy, [50, 95]), 1e3 * np.median(idle)
    detail = f"{busy:.1f} and {idle:.1f} ms; {slow:.1f} at the 95th percentile"
    report.row(f"first token beside {len(others)} streams, against idle", busy / idle, detail, 3)


def start_model(stack, driver, work):
    model = stack.enter_context(shared(work, driver.address))
    [row] = driver.status()["models"]
    assert not row["unbatched_reason"], row["unbatched_reason"]
    return model


def check_answers(work, folder):
    subprocess.run([sys.executable, "-m", CLIENT, work, folder, "check"], check=True, cwd=ROOT)


def on_the_cpu(report, folder):
    clients = CLIENT, "smol", folder
    count = CLIENTS["smol"]
    with Driver(folder) as driver, ExitStack() as stack:
        model = start_model(stack, driver, "smol")
        sharing = start_clients(stack, count, *clients, "stream", driver.address)
        driver.await_rest()
        our_memory = megabytes([*sharing, *driver.processes()])
        with ExitStack() as copies:
            private = start_clients(copies, count, *clients, "private")
            their_memory = megabytes(private)
            ours, theirs = tokens_per_second([sharing, private], 10)
        report.heading(f"{count} processes that stream from SmolLM2-135M")
        report.row("tokens/s", ours / theirs, f"{ours:.1f} and {theirs:.1f}", at_least=2)
        detail = f"{our_memory:.0f} and {their_memory:.0f} MB"
        report.row("total PSS", our_memory / their_memory, detail, 0.3)
        sharing += start_clients(stack, 14 - count, *clients, "stream", driver.address)
        report_first_token(report, model, sharing, 30)
    check_answers("smol", folder)


def on_cuda(report, folder):
    clients = CLIENT, "qwen", folder
    count = CLIENTS["qwen"]
    with Driver(folder) as driver, ExitStack() as stack:
        at_first = gpu_megabytes()
        model = start_model(stack, driver, "qwen")
        ways = "generate", "stream"
        sides = [start_clients(stack, count, *clients, way, driver.address) for way in ways]
        with_ours = gpu_megabytes()
        sides.append(start_clients(stack, count, *clients, "private"))
        memory = with_ours - at_first, gpu_megabytes() - with_ours
        sides.append(start_clients(stack, 1, *clients, "engine"))
        *ours, private, engine = tokens_per_second(sides, 2)
        report.heading(f"{count} processes that use Qwen2.5-0.5B's dimensions, in tokens/s")
        for way, rate in zip(ways, ours, strict=True):
            for other, theirs, least in ("its engine", engine, 0.9), ("copies", private, 3.5):
                detail = f"{rate:.0f} and {theirs:.0f}"
                report.row(f"{way}, against {other}", rate / theirs, detail, at_least=least)
        report.row("GPU memory", memory[0] / memory[1], f"{memory[0]} and {memory[1]} MiB")
        report_first_token(report, model, sides[1][:14], 4)
    check_answers("qwen", folder)
