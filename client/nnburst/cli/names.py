"""`nnburst publish` and `nnburst unpublish`."""

import argparse
import json
from contextlib import suppress
from functools import partial
from typing import Any

from nnburst_shared.contract import limits
from nnburst_shared.contract.serve_options import seconds, state_pair, whole_number
from nnburst_shared.system.address import socket_path

from .._api import publishing
from .progress import while_preparing
from .table import printable

_KEYWORDS = "device", "threads", "options", "signature", "max_batch", "state", "pad"


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """MODEL, and a flag for each keyword of `load` that decides what is loaded."""
    parser.add_argument("model", metavar="MODEL", help="a file, or a served model's name")
    parser.add_argument("--device", metavar="NAME", help="(default: cpu)")
    parser.add_argument(
        "--threads", type=partial(whole_number, limits.THREADS), metavar="N", help="for each run"
    )
    parser.add_argument(
        "--max-batch",
        type=partial(whole_number, limits.BATCH_ROWS),
        metavar="ROWS",
        help="let requests run together, up to this many rows",
    )
    parser.add_argument(
        "--state",
        type=state_pair,
        action="append",
        metavar="OUTPUT=INPUT",
        help="keep this output for a client's next call (repeatable)",
    )
    parser.add_argument(
        "--pad",
        type=_pad_pair,
        action="append",
        metavar="INPUT=VALUE",
        help="fill this input to a batch's longest (repeatable)",
    )
    parser.add_argument("--signature", metavar="NAME", help="of a LiteRT model")
    parser.add_argument("--options", type=_json_object, metavar="JSON", help="the engine's own")


def model_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {keyword: getattr(arguments, keyword) for keyword in _KEYWORDS}
    return {k: dict(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}


def add_name(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")


def add_publish_options(parser: argparse.ArgumentParser) -> None:
    add_name(parser)
    add_model_options(parser)
    parser.add_argument(
        "--idle-unload",
        type=seconds,
        metavar="SECONDS",
        help="unload it after this long without a call",
    )
    parser.add_argument("--timeout", type=seconds, metavar="SECONDS", help="for loading")


def publish(arguments: argparse.Namespace) -> None:
    with while_preparing(arguments.model):
        version = publishing.publish(
            arguments.name,
            arguments.model,
            address=arguments.address,
            timeout=arguments.timeout,
            idle_unload=arguments.idle_unload,
            **model_keywords(arguments),
        )
    print(f"{printable(arguments.name)} is at version {version}", flush=True)


def unpublish(arguments: argparse.Namespace) -> None:
    # With an address, no driver is started.
    publishing.unpublish(arguments.name, address=socket_path(arguments.address))


def _pad_pair(text: str) -> tuple[str, object]:
    name, is_pair, value = text.partition("=")
    if not name or not is_pair:
        raise argparse.ArgumentTypeError(f"expected INPUT=VALUE, got {text!r}")
    for kind in int, float:
        with suppress(ValueError):
            return name, kind(value)
    return name, value


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise argparse.ArgumentTypeError(f'expected JSON such as {{"name": "value"}}, got {text!r}')
