"""One client's latency on today's code, beside the last release's."""

import statistics
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np

from tests.support import real_models
from tests.support.drivers import ROOT

from .latency import GAP, LARGE, one_core, relu

PYTHONS = ROOT / ".venv-release/bin/python", sys.executable
ROUNDS = 60
# Two runs of the same code differ by about this much.
SAME = 1.05


def measure(report, folder, title, path, feeds):
    np.savez(folder / "feeds.npz", **feeds)
    script = Path(__file__).with_name("release_client.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        sides = [
            stack.enter_context(subprocess.Popen([python, script, path, folder], **pipes))
            for python in PYTHONS
        ]
        for side in sides:
            side.stdout.readline()

        def median_us(side, way, gap):
            print(way, gap, file=side.stdin, flush=True)
            return float(side.stdout.readline())

        report.heading(f"{title}: today's median, of the release's")
        for pace, gap in ("back to back", 0), ("2 ms apart", GAP):
            for way in "call.run()", "model.run()":
                rounds = [[median_us(side, way, gap) for side in sides] for _ in range(ROUNDS)]
                old, new = map(statistics.median, zip(*rounds, strict=True))
                ratio = statistics.median(ours / theirs for theirs, ours in rounds)
                report.row(f"{way}, {pace}", ratio, f"{new:.1f} and {old:.1f} µs", SAME)


def against_release(report, folder):
    cases = [
        ("Relu over 64 floats", nullcontext(), *relu(folder, 64)),
        ("The same on one core", one_core(), *relu(folder, 64)),
        ("silero VAD", nullcontext(), real_models.SILERO, real_models.silero_feeds()),
        ("Relu over 6 MB", nullcontext(), *relu(folder, LARGE)),
    ]
    for title, cores, path, feeds in cases:
        if path.exists():
            with cores:
                measure(report, folder, title, path, feeds)
