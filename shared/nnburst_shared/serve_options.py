"""The daemon's command line, which `nnburst serve` and a client that starts a driver both use."""

import argparse
import math

from . import limits
from .types import FEATURE_LEVELS

ON_DEMAND = "--on-demand"
"""Makes the daemon leave its parent, and write one of these lines to stdout unless it fails."""
READY = b"ready\n"
ADDRESS_IN_USE = b"in use\n"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help="a file to keep loaded, served under its stem"
    )
    parser.add_argument(
        "--feature-level",
        type=int,
        choices=FEATURE_LEVELS,
        default=max(FEATURE_LEVELS),
        help="the HAL level to offer (default: %(default)s)",
    )
    parser.add_argument(
        "--hang-timeout",
        type=seconds,
        default=120.0,
        metavar="SECONDS",
        help="replace a worker that is stuck for this long (default: %(default)g)",
    )
    parser.add_argument(
        "--threads",
        type=_threads,
        default=0,
        metavar="N",
        help="the cores that all models share (default: as affinity and cgroup quota allow)",
    )
    parser.add_argument(
        "--idle-exit",
        type=seconds,
        default=math.inf,
        metavar="SECONDS",
        help="exit this long after the last client has gone (default: never)",
    )
    parser.add_argument(ON_DEMAND, action="store_true", help=argparse.SUPPRESS)


def _threads(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= limits.THREADS:
        raise argparse.ArgumentTypeError(f"expected 1 to {limits.THREADS}, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) <= 1e8:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
    return float(text)
