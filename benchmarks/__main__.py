"""`make bench`: every performance target, beside its figure. Run it on a quiet machine."""

import argparse
import sys
import tempfile
from pathlib import Path

from . import failures, gpu, latency, throughput
from .report import Report

PARTS = {
    "latency": latency.channel,
    "grpc": latency.over_grpc,
    "throughput": throughput.eight_clients,
    "faults": failures.faults,
    "gpu": gpu.against_pytorch,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "--only", choices=PARTS, nargs="+", default=[part for part in PARTS if part != "gpu"]
)
report = Report()
for part in parser.parse_args().only:
    with tempfile.TemporaryDirectory() as folder:
        PARTS[part](report, Path(folder))
print(f"\n{len(report.missed)} targets missed")
sys.exit(bool(report.missed))
