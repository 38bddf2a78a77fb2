"""The daemon's command line, which `nnburst serve` passes on."""

import argparse
import math
import re
from functools import partial
from typing import NamedTuple

from . import defaults, limits
from .errors import InvalidArgumentError
from .handshake import ON_DEMAND
from .sizes import parse_size
from .types import FEATURE_LEVELS

_HOST_AND_PORT = re.compile(
    r"(?:((?:[\w-]{1,63}\.)*[\w-]{1,63})|\[([0-9a-fA-F:.]+)\]):(\d{1,5})", re.ASCII
)


class HostAndPort(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "HostAndPort":
        if not (found := _HOST_AND_PORT.fullmatch(text)) or int(found[3]) > 65535:
            raise argparse.ArgumentTypeError(
                f"expected HOST:PORT, such as 127.0.0.1:8001 or [::1]:8001, got {text!r}"
            )
        return cls(found[1] or found[2], int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="[NAME=]MODEL",
        help="a file to keep loaded, under NAME or else under its stem",
    )
    parser.add_argument(
        "--config", metavar="FILE.toml", help="more models and options; SIGHUP reads it again"
    )
    parser.add_argument("--device", metavar="NAME", help="for the served models (default: cpu)")
    parser.add_argument(
        "--max-batch",
        type=partial(whole_number, limits.BATCH_ROWS),
        metavar="ROWS",
        help="let requests to a served model run together, up to this many rows",
    )
    parser.add_argument(
        "--idle-unload",
        type=seconds,
        default=math.inf,
        metavar="SECONDS",
        help="unload any model that has had no call for this long (default: never)",
    )
    parser.add_argument(
        "--memory",
        type=size,
        metavar="SIZE",
        help="unload the least recently used models to keep all within this, such as 4G",
    )
    parser.add_argument(
        "--gpu-memory",
        type=size,
        metavar="SIZE",
        help="put the least recently used models to sleep to keep each GPU's within this",
    )
    parser.add_argument(
        "--state",
        type=state_pair,
        action="append",
        default=[],
        metavar="OUTPUT=INPUT",
        help="keep this output of the served models for a sequence's next request (repeatable)",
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
        metavar="SECONDS",
        help="replace a worker whose call takes this long, even if its caller still waits "
        f"(default: {defaults.HANG_SECONDS:g}, and only once nobody waits)",
    )
    parser.add_argument(
        "--threads",
        type=partial(whole_number, limits.THREADS),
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
    parser.add_argument(
        "--log-level",
        type=str.lower,
        choices=("debug", "info", "warning", "error"),
        default="info",
        help="(default: %(default)s)",
    )
    parser.add_argument(
        "--metrics", type=HostAndPort.parse, metavar="HOST:PORT", help="serve Prometheus metrics"
    )
    remote = parser.add_argument_group("other hosts")
    remote.add_argument(
        "--listen",
        type=HostAndPort.parse,
        metavar="HOST:PORT",
        help="open the Open Inference Protocol over TCP, for the served models",
    )
    remote.add_argument(
        "--http", type=HostAndPort.parse, metavar="HOST:PORT", help="the same in its REST form"
    )
    remote.add_argument("--tls-cert", metavar="FILE", help="a certificate chain, in PEM")
    remote.add_argument("--tls-key", metavar="FILE", help="its key, in PEM")
    remote.add_argument("--token-file", metavar="FILE", help="holds the token that calls must bear")
    remote.add_argument(
        "--insecure", action="store_true", help="listen beyond loopback without TLS or a token"
    )
    parser.add_argument(ON_DEMAND, action="store_true", help=argparse.SUPPRESS)


def state_pair(text: str) -> tuple[str, str]:
    output, _, input_ = text.partition("=")
    if not output or not input_:
        raise argparse.ArgumentTypeError(f"expected OUTPUT=INPUT, got {text!r}")
    return output, input_


def whole_number(most: int, text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= most:
        raise argparse.ArgumentTypeError(f"expected 1 to {most}, got {text!r}")
    return int(text)


def size(text: str) -> int:
    try:
        return parse_size(text, "it")
    except InvalidArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def seconds(text: str) -> float:
    if not 0 < float(text) <= 1e8:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
    return float(text)
