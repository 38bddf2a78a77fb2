"""`nnburst conformance`."""

import argparse
import json
import sys
from collections import Counter, defaultdict

from nnburst_shared.contract.errors import Error, InvalidArgumentError

from ... import hal
from ..progress import Progress
from ..table import print_table, printable
from . import vectors
from .running import FAILED, PASSED, PATHS, UNSUPPORTED, run_case

_OUTCOMES = PASSED, FAILED, UNSUPPORTED


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=".jsonl or .jsonl.gz")
    parser.add_argument("--device", default="cpu", help="(default: %(default)s)")
    parser.add_argument(
        "--path", choices=PATHS, default="burst", help="how to execute (default: %(default)s)"
    )
    parser.add_argument(
        "--open-shapes",
        action="store_true",
        help="leave the outputs' extents for the driver to find",
    )
    parser.add_argument("--json", action="store_true", help="print the counts as one JSON object")


def conformance(arguments: argparse.Namespace) -> None:
    lines = [entry for path in arguments.files for entry in vectors.read_lines(path)]
    if not lines:
        raise InvalidArgumentError("the files hold no cases")
    cases = [vectors.parse(*entry) for entry in lines]
    totals: Counter[str] = Counter()
    of_operation: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with hal.connect(arguments.address) as connection, Progress() as progress:
        device = connection.device(arguments.device)
        for number, case in enumerate(cases, 1):
            outcome, reason = run_case(device, case, arguments.path, arguments.open_shapes)
            if not connection.is_alive:
                raise Error(f"the driver went away during {case.name!r}")
            totals[outcome] += 1
            for operation in case.operations:
                of_operation[operation][outcome] += 1
            if outcome == FAILED:
                progress.say(printable(f"FAILED {case.name}: {reason}"))
            progress.show(f"{number} of {len(cases)} cases, {totals[FAILED]} failed")
    if arguments.json:
        print(json.dumps({outcome: totals[outcome] for outcome in _OUTCOMES}), flush=True)
    else:
        rows = [*sorted(of_operation.items()), ("all cases", totals)]
        header = ("OPERATION", *map(str.upper, _OUTCOMES))
        print_table([header, *((name, *(n[o] for o in _OUTCOMES)) for name, n in rows)])
    if totals[FAILED]:
        sys.exit(1)
