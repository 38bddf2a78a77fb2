"""What a new process pays before its first call."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np

import nnburst
from nnburst.cli.timing import compare
from tests.support import networks, onnx_models, real_models
from tests.support.drivers import Driver

from .latency import SECONDS, bare_echo, figures, relu

IMPORTS = "import numpy, grpc", "import nnburst", "from nnburst import load"


def import_seconds(statement, folder):
    """With bytecode, as an installed package has it."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    script = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script], env=environment))


def importing_and_loading(report, folder):
    rounds = [[import_seconds(line, folder) for line in IMPORTS] for _ in range(31)]
    theirs, ours, whole = map(statistics.median, zip(*rounds, strict=True))
    report.heading(f"Importing numpy and grpc: {theirs * 1000:.0f} ms")
    report.row("import nnburst", ours / theirs, f"{ours * 1000:.0f} ms", 1.3)
    report.row("with all that load needs", whole / theirs, f"{whole * 1000:.0f} ms")
    paths = {"Relu": relu(folder, 64)[0], "MiniLM, 90 MB": real_models.minilm()}
    with Driver(folder, *paths.values()) as driver, bare_echo(folder) as echo:
        calls = {
            name: lambda path=path: nnburst.load(path, address=driver.address).close()
            for name, path in paths.items()
        }
        for call in calls.values():
            call()
        driver.await_rest()
        found = compare({"echo": echo, **calls}, SECONDS)
    base = found.pop("echo")
    report.heading(f"Loading a model that the driver holds: a bare gRPC call takes {figures(base)}")
    for name, latency in found.items():
        report.row(name, latency.median_us / base.median_us, figures(latency), 20)


def first_calls(report, folder):
    mlp = onnx_models.save(networks.mlp(), folder / "mlp.onnx")
    cases = {
        "Relu": relu(folder, 64),
        "MLP": (mlp, np.ones((1, 256), np.float32)),
        "MLP, 4,096 rows": (mlp, np.ones((4096, 256), np.float32)),
    }
    report.heading("The calls in the first 0.2 s after a load, of later ones")
    for title, (path, feeds) in cases.items():
        ratios = []
        for _ in range(7):
            with Driver(folder) as driver:
                driver.await_rest()
                with nnburst.load(path, address=driver.address) as model:
                    model.run(feeds)
                    first = mean_seconds(partial(model.run, feeds))
                    driver.await_rest()
                    ratios.append(first / mean_seconds(partial(model.run, feeds)))
        spread = f"loads from {min(ratios):.2f} to {max(ratios):.2f}"
        report.row(title, statistics.median(ratios), spread, at_most=1.25)


def mean_seconds(call):
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.2:
        call()
        count += 1
    return elapsed / count
