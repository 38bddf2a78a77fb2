"""`make bench-peers`. Run it on a quiet machine."""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

from tests.support import onnx_models

from ..report import Report
from . import chart, matrix, targets
from .common import model_path
from .roster import PEERS

parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
parser.add_argument("--out", type=Path, default=Path("build"), help="for peers.csv and peers.svg")
parser.add_argument("--seconds", type=float, default=0.5, help="for each cell")
parser.add_argument("--targets-only", action="store_true")
arguments, report, rows = parser.parse_args(), Report(), []

with tempfile.TemporaryDirectory() as folder:
    onnx_models.save(onnx_models.relu(["n"]), model_path(folder))
    targets.one_client(report, folder)
    targets.many_clients(report, folder)
    if not arguments.targets_only:
        for row in matrix.measure(folder, arguments.seconds):
            if not rows:
                print("\n" + "".join(f"{name:>{24 if name == 'peer' else 17}}" for name in row))
            print("".join(f"{v:>{24 if v in PEERS else 17}}" for v in row.values()), flush=True)
            rows.append(row)
if rows:
    arguments.out.mkdir(exist_ok=True)
    with (arguments.out / "peers.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    chart.draw(rows, arguments.out / "peers.svg")
print(f"\n{len(report.missed)} targets missed")
sys.exit(bool(report.missed))
