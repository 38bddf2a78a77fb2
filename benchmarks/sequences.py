"""State in the driver, and padded batches, with default settings."""

import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime

import nnburst
from tests.support import real_models
from tests.support.drivers import Driver

from .rounds import all_rates, mean_batch, start_clients

CLIENTS = 16, "benchmarks.sequence_client"
TOKENS = 256


def decoder(report, folder):
    path, settings = real_models.export_distilgpt2(folder / "gpt2"), onnxruntime.SessionOptions()
    # Or its threads would spin into the other side's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, settings)

    def timed(step):
        began = time.perf_counter()
        return real_models.generate(step, TOKENS), time.perf_counter() - began

    with (
        Driver(folder) as driver,
        nnburst.load(path, address=driver.address, state=real_models.DECODER_STATE) as model,
    ):
        driver.await_rest()
        rounds = []
        for _ in range(6):
            model.reset()
            expected, base = timed(real_models.decoder_step(session))
            tokens, seconds = timed(lambda feeds: model.run(feeds)["logits"])
            assert tokens == expected
            rounds.append((seconds / base, base))
    ratios, bases = zip(*rounds[1:], strict=True)
    report.heading(f"distilgpt2, {TOKENS} tokens: {statistics.median(bases):.2f} s in-process")
    spread = f"rounds from {min(ratios):.2f} to {max(ratios):.2f}"
    report.row("time with state", statistics.median(ratios), spread, at_most=1.05)


def against_private_copies(report, folder, title, path, work, target):
    if not Path(path).exists():
        return report.heading(f"Skipped: {path} is missing")
    with Driver(folder) as driver, ExitStack() as stack:
        ways = driver.address, "private"
        sides = [start_clients(stack, *CLIENTS, way, path, *work) for way in ways]
        driver.await_rest()
        ours, private = all_rates(*sides, rounds=7)
        mean = mean_batch(driver, Path(path).stem)
    ratios = ours / private
    report.heading(f"{title}: {CLIENTS[0]} private copies make {np.median(private):.0f} calls/s")
    detail = f"rounds from {ratios.min():.2f} to {ratios.max():.2f}, batches of {mean:.1f}"
    return report.row("throughput", np.median(ratios), detail, at_least=target)


def silero_with_state(report, folder):
    against_private_copies(report, folder, "silero with state", real_models.SILERO, [], 1.3)


def padded_texts(report, folder):
    for longest, target in (16, 1.15), (64, 0.95):
        title = f"MiniLM, 5 to {longest} tokens"
        against_private_copies(report, folder, title, real_models.minilm(), [str(longest)], target)
