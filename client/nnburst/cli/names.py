"""`nnburst publish` and `nnburst unpublish`."""

import argparse
import json
import os
import re
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.serve_options import seconds, size, state_pair, whole_number
from nnburst_shared.system.address import socket_path

from .._api import publishing
from .control import read_status
from .progress import while_preparing
from .table import printable

_KEYWORDS = "device", "threads", "options", "signature", "max_batch", "state", "pad"
_OBJECT_KEYWORDS = (
    *("factory", "args", "kwargs", "replicas", "concurrency", "stateful"),
    *("max_memory", "call_timeout", "python", "requirements", "cuda_graphs"),
)


def add_model_options(parser: argparse.ArgumentParser, is_optional: bool = False) -> None:
    """MODEL, and a flag for each keyword of `load` that decides what is loaded."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if is_optional else None,
        help="a file, or a served model's name",
    )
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
    parser.add_argument(
        "--options", type=partial(_json, dict), metavar="JSON", help="the engine's own"
    )


def model_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {keyword: getattr(arguments, keyword) for keyword in _KEYWORDS}
    return {k: dict(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}


def add_name(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")


def add_publish_options(parser: argparse.ArgumentParser) -> None:
    add_name(parser)
    add_model_options(parser, is_optional=True)
    parser.add_argument(
        "--idle-unload",
        type=seconds,
        metavar="SECONDS",
        help="unload it after this long without a call",
    )
    parser.add_argument("--timeout", type=seconds, metavar="SECONDS", help="for loading")
    group = parser.add_argument_group("a Python object, in place of MODEL")
    group.add_argument("--factory", metavar="MODULE:NAME", help="what builds it")
    group.add_argument("--args", type=partial(_json, list), metavar="JSON", help="the factory's")
    group.add_argument("--kwargs", type=partial(_json, dict), metavar="JSON", help="the factory's")
    group.add_argument(
        "--batched",
        action="append",
        metavar="METHOD[=ARGUMENT,...]",
        help="let its calls run together (repeatable)",
    )
    group.add_argument("--replicas", type=partial(whole_number, limits.REPLICAS), metavar="N")
    group.add_argument("--concurrency", type=partial(whole_number, limits.CONCURRENCY), metavar="N")
    group.add_argument("--stateful", action=argparse.BooleanOptionalAction)
    group.add_argument("--cuda-graphs", action="store_true", default=None)
    group.add_argument("--max-memory", type=size, metavar="SIZE")
    group.add_argument("--call-timeout", type=seconds, metavar="SECONDS")
    group.add_argument("--python", metavar="PATH", help="a virtual environment or an interpreter")
    group.add_argument(
        "--requirement",
        dest="requirements",
        action="append",
        metavar="PACKAGE",
        help="for an environment that uv makes (repeatable)",
    )


def publish(arguments: argparse.Namespace) -> None:
    given = {keyword: getattr(arguments, keyword) for keyword in _OBJECT_KEYWORDS}
    if arguments.batched:
        given["batched"] = _batched(arguments.batched)
    if not (model := arguments.model or arguments.factory):
        raise InvalidArgumentError("publish needs a MODEL, or --factory MODULE:NAME")
    if not arguments.factory and _is_factory(model, arguments.address):
        given["factory"], arguments.model = model, None
    if given["factory"]:
        sys.path.insert(0, os.getcwd())  # As with `python -m`.
    with while_preparing(model):
        version = publishing.publish(
            arguments.name,
            arguments.model,
            address=arguments.address,
            timeout=arguments.timeout,
            idle_unload=arguments.idle_unload,
            **model_keywords(arguments),
            **{keyword: value for keyword, value in given.items() if value is not None},
        )
    print(f"{printable(arguments.name)} is at version {version}", flush=True)


def unpublish(arguments: argparse.Namespace) -> None:
    # With an address, no driver is started.
    publishing.unpublish(arguments.name, address=socket_path(arguments.address))


def _is_factory(model: str, address: str | None) -> bool:
    """A file or a served name may look like one, as "resnet:v1" does."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", model) or os.path.exists(model):
        return False
    with suppress(Error):  # No driver runs yet.
        rows = read_status(socket_path(address))["models"]
        return not any(row["name"] == model and row["version"] for row in rows)
    return True


def _pad_pair(text: str) -> tuple[str, object]:
    name, is_pair, value = text.partition("=")
    if not name or not is_pair:
        raise argparse.ArgumentTypeError(f"expected INPUT=VALUE, got {text!r}")
    for kind in int, float:
        with suppress(ValueError):
            return name, kind(value)
    return name, value


def _batched(words: list[str]) -> list[str] | dict[str, list[str]]:
    pairs = [word.partition("=") for word in words]
    if not any(is_pair for _, is_pair, _ in pairs):
        return words
    return {method: [name for name in names.split(",") if name] for method, _, names in pairs}


def _json(kind: type, text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), kind):
            return found
    example = '{"name": "value"}' if kind is dict else '["value", 1]'
    raise argparse.ArgumentTypeError(f"expected JSON such as {example}, got {text!r}")
