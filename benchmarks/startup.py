"""What a new process pays before its first call."""

import os
import statistics
import subprocess
import sys

import nnburst
from nnburst.cli.timing import compare
from tests.support import real_models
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
        driver.await_spare()
        found = compare({"echo": echo, **calls}, SECONDS)
    base = found.pop("echo")
    report.heading(f"Loading a model that the driver holds: a bare gRPC call takes {figures(base)}")
    for name, latency in found.items():
        report.row(name, latency.median_us / base.median_us, figures(latency), 20)
