"""`make fuzz`: runs each target under Atheris. Corpora and findings stay in build/fuzz."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import atheris

from . import TARGETS

ROOT = Path(__file__).parents[2]
OUTPUT = ROOT / "build/fuzz"


def native_environment():
    """Builds the loop with its harness, under the sanitizers and with coverage."""
    native, library = ROOT / "server/nnburst_server/native", OUTPUT / "loop.so"
    parts = (
        "batch",
        "call",
        "control",
        "cores",
        "loan",
        "loop",
        "queues",
        "repeats",
        "request",
        "stack",
        "state",
    )
    sources = [Path(__file__).with_name("loop_harness.c"), *(native / f"{p}.c" for p in parts)]
    flags = (
        "-shared -fPIC -g -O1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"
    )
    includes = f"-I{native}", f"-I{ROOT}/shared/nnburst_shared/channel"
    subprocess.run(["clang", *flags.split(), *includes, *sources, "-o", library], check=True)
    return {
        "LD_PRELOAD": os.path.join(atheris.path(), "asan_with_fuzzer.so"),
        "ASAN_OPTIONS": "detect_leaks=0",
        "LOOP_LIBRARY": str(library),
    }


def fuzz(target):
    (corpus := OUTPUT / target).mkdir(parents=True, exist_ok=True)
    limits = {
        "max_total_time": arguments.seconds,
        "runs": arguments.runs,
        "seed": arguments.seed,
        "rss_limit_mb": arguments.megabytes,
        "timeout": 20,
        "max_len": 16384,
        "artifact_prefix": f"{OUTPUT}/{target}-",
        "print_final_stats": 1,
    }
    options = (f"-{name}={value}" for name, value in limits.items())
    command = [sys.executable, "-m", "tests.fuzz.process", target, corpus, *options]
    environment = os.environ | (native_environment() if target == "mailbox" else {})
    with (log := OUTPUT / f"{target}.log").open("wb") as output:
        failed = subprocess.call(command, stdout=output, stderr=output, cwd=ROOT, env=environment)
    said = log.read_text(errors="replace")
    if failed:
        report = said.rpartition(" exec/s: ")[2][-3000:]
        print(f"{target}: FAILED; the end of {log}:\n{report}", flush=True)
    else:
        runs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", said)[-1]
        [peak] = re.findall(r"peak_rss_mb: +(\d+)", said)
        print(f"{target}: {int(runs):,} inputs, {edges} edges, {peak} MB at most", flush=True)
    return failed


parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("--only", choices=TARGETS, nargs="+", default=TARGETS)
parser.add_argument("--seconds", type=int, default=600, help="for each target")
parser.add_argument("--runs", type=int, default=-1, help="stop after this many inputs")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--megabytes", type=int, default=2048, help="more memory is a finding")
parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
arguments = parser.parse_args()
with ThreadPoolExecutor(arguments.jobs) as jobs:
    sys.exit(any(list(jobs.map(fuzz, arguments.only))))
