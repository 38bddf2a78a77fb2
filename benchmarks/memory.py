"""`make bench-memory`: the PSS of the driver, and of two web services.

PSS divides a library's pages among all who map them. So this process imports no NumPy, gRPC or
engine, and no other Python program should run meanwhile.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import psutil

from .report import Report

ROOT = Path(__file__).parents[1]
TINY_MODELS, WEB_WORKERS, REST_SECONDS = 8, 4, 2
CALL_A_NEW_MODEL = """
import sys, numpy, onnx, nnburst
model = onnx.load("examples/digits.onnx")
model.doc_string = name = sys.argv[1]
nnburst.publish(name, model.SerializeToString())
with nnburst.load(name) as loaded:
    for _ in range(2000):
        assert loaded.run(numpy.ones((1, 5, 3), "float32"))["probabilities"].argmax() == 8
"""


def megabytes(*parents):
    time.sleep(REST_SECONDS)
    processes = [found for parent in parents for found in (parent, *parent.children(True))]
    return sum(process.memory_full_info().pss for process in processes) / 1e6


@contextmanager
def running(*arguments, **keywords):
    with psutil.Popen([sys.executable, "-m", *arguments], cwd=ROOT, **keywords) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def driver(folder):
    os.environ["NNBURST_ADDRESS"] = f"unix:{folder}/driver.sock"
    with running("nnburst", "serve", stderr=subprocess.PIPE) as daemon:
        assert b"listening" in (said := daemon.stderr.readline()), said
        ThreadPoolExecutor(1).submit(daemon.stderr.read)
        yield daemon


def footprint(report):
    with tempfile.TemporaryDirectory() as folder, driver(folder) as daemon:
        sizes = [megabytes(daemon)]
        for number in range(TINY_MODELS):
            subprocess.run(
                [sys.executable, "-c", CALL_A_NEW_MODEL, f"m{number}"], cwd=ROOT, check=True
            )
            if number in (0, TINY_MODELS - 1):
                sizes.append(megabytes(daemon))
    empty, one, all_ = sizes
    report.heading("The driver's processes: PSS in MB")
    report.row("no model", empty, at_most=90)
    report.row(f"each of {TINY_MODELS} tiny models", (all_ - empty) / TINY_MODELS, at_most=12)
    report.row("  the first, which pages the engine's code in", one - empty)
    report.row("  each later one", (all_ - one) / (TINY_MODELS - 1))


def ask(address, number):
    with closing(HTTPConnection(*address, timeout=300)) as connection:
        connection.request("POST", "/", f"the quick brown fox number {number} jumps over a dog")
        assert (response := connection.getresponse()).status == 200 and response.read()


def serve_and_weigh(example, way):
    """Returns the megabytes of all processes, and the requests per second."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        parents = [stack.enter_context(driver(folder))] if way == "nnburst" else []
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        options = f"--workers={WEB_WORKERS} --timeout=300 --bind=fd://{listener.fileno()}"
        options += " --log-level=warning --pythonpath=examples" + " --preload" * (way != "private")
        app = f"{example}:app" if way == "nnburst" else f"benchmarks.in_process_app:of({example!r})"
        keywords = {
            "pass_fds": [listener.fileno()],
            "env": os.environ | {"XDG_RUNTIME_DIR": folder},
        }
        parents.append(stack.enter_context(running("gunicorn", *options.split(), app, **keywords)))
        with ThreadPoolExecutor(2 * WEB_WORKERS) as users:
            for _ in range(3):  # The earlier rounds wait for the workers to start.
                began = time.monotonic()
                answers = list(users.map(partial(ask, listener.getsockname()), range(300)))
                rate = len(answers) / (time.monotonic() - began)
        return megabytes(*parents), rate


def web(report):
    for example in "embedding_service", "sentence_service":
        report.heading(f"examples/{example}.py with {WEB_WORKERS} workers")
        for way in "private", "--preload", "nnburst":
            size, rate = serve_and_weigh(example, way)
            report.row(f"{way}, PSS in MB", size)
            report.row("  requests/s", rate)


PARTS = {"footprint": footprint, "web": web}
parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
parser.add_argument("--runs", type=int, default=1, help="repeat each part, and give the spread")
arguments, report = parser.parse_args(), Report()
for part in arguments.only:
    report.repeat(PARTS[part], arguments.runs)
sys.exit(bool(report.missed))
