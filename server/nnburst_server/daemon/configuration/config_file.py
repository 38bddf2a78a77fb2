"""Reads and checks the file of `serve --config`. Every error names its place."""

import argparse
import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import Error, InvalidArgumentError, os_errors, past_limit
from nnburst_shared.contract.names import check_name
from nnburst_shared.contract.serve_options import HostAndPort, seconds, size, whole_number
from nnburst_shared.contract.suggestions import suggestion
from nnburst_shared.contract.types import FEATURE_LEVELS
from nnburst_shared.system.option_paths import portable_options
from nnburst_shared.system.paths import portable_path


class ModelTable(NamedTuple):
    place: str
    keywords: dict[str, Any]


class Config(NamedTuple):
    folder: str = ""
    flags: Mapping[str, Any] = {}
    """As the command line's parser would give them."""
    models: Mapping[str, ModelTable] = {}


class _Kind(NamedTuple):
    description: str
    types: tuple[type, ...]
    convert: Callable[[Any], Any] = lambda value: value
    items: tuple[type, ...] = (object,)
    """Of an array or a table."""


def _one_of(choices: Sequence[object], value: object) -> object:
    if value not in choices:
        raise ValueError(f"expected one of {', '.join(map(str, choices))}, got {value!r}")
    return value


def _count(most: int) -> _Kind:
    return _Kind("a whole number", (int,), lambda value: whole_number(most, str(value)))


def _seconds_or_never(value: float) -> float:
    return value if value == float("inf") else seconds(str(value))


_TEXT = _Kind("a string", (str,))
_PATH = _Kind("a path in quotes", (str,))
_SOCKET = _Kind('a string such as "unix:nnburst.sock"', (str,))
_SWITCH = _Kind("true or false", (bool,))
_SECONDS = _Kind("a number of seconds", (int, float), lambda value: seconds(str(value)))
_IDLE_SECONDS = _SECONDS._replace(convert=_seconds_or_never)
_PORT = _Kind('a string such as "127.0.0.1:8000"', (str,), HostAndPort.parse)
_LEVEL = _Kind("a whole number", (int,), partial(_one_of, FEATURE_LEVELS))
_LOG_LEVELS = "debug", "info", "warning", "error"
_STATE = _Kind('a table such as { "stateN" = "state" }', (dict,), items=(str,))
_SIZE = _Kind('a size such as "4G"', (str, int), lambda value: size(str(value)))
_OPTIONS = _Kind("a table", (dict,))
_FLAGS = {
    "address": _SOCKET,
    "device": _TEXT,
    "max_batch": _count(limits.BATCH_ROWS),
    "state": _STATE._replace(convert=lambda pairs: list(pairs.items())),
    "idle_unload": _IDLE_SECONDS,
    "feature_level": _LEVEL,
    "memory": _SIZE,
    "gpu_memory": _SIZE,
    "hang_timeout": _SECONDS,
    "threads": _count(limits.THREADS),
    "idle_exit": _IDLE_SECONDS,
    "log_level": _Kind("a string", (str,), lambda level: _one_of(_LOG_LEVELS, level.lower())),
    "metrics": _PORT,
    "listen": _PORT,
    "http": _PORT,
    "tls_cert": _PATH,
    "tls_key": _PATH,
    "token_file": _PATH,
    "insecure": _SWITCH,
    "models": _Kind("a table [models.NAME] for each model", (dict,)),
}
_OF_BOTH = {
    "threads": _count(limits.THREADS),
    "max_batch": _count(limits.BATCH_ROWS),
    "device": _TEXT,
    "timeout": _SECONDS,
    "idle_unload": _IDLE_SECONDS,
}
_OF_A_FILE = _OF_BOTH | {
    "path": _PATH,
    "options": _OPTIONS,
    "signature": _TEXT,
    "state": _STATE,
    "pad": _Kind('a table such as { "input_ids" = 0 }', (dict,), items=(int, float, str)),
    "feature_level": _LEVEL,
}
_OF_AN_OBJECT = _OF_BOTH | {
    "factory": _Kind('a string such as "module:name"', (str,)),
    "args": _Kind("an array", (list,)),
    "kwargs": _Kind("a table", (dict,)),
    "batched": _Kind('an array such as ["encode"]', (list, str, dict), items=(str, list)),
    "pad": _Kind('a table such as { "input_ids" = 0 }', (dict,), items=(int, float)),
    "replicas": _count(limits.REPLICAS),
    "concurrency": _count(limits.CONCURRENCY),
    "stateful": _SWITCH,
    "cuda_graphs": _SWITCH,
    "max_memory": _SIZE,
    "python": _PATH,
    "requirements": _Kind('an array such as ["transformers<5"]', (list, str), items=(str,)),
    "call_timeout": _SECONDS,
}
_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)


def read_config(path: str) -> Config:
    with os_errors(f"cannot read {path!r}", InvalidArgumentError), open(path, "rb") as file:
        content = file.read(limits.CONFIG_FILE_BYTES + 1)
    if len(content) > limits.CONFIG_FILE_BYTES:
        raise past_limit(f"bytes in {path!r}", len(content), limits.CONFIG_FILE_BYTES)
    try:
        return parse_config(content, os.path.dirname(portable_path(path)))
    except Error as error:
        raise InvalidArgumentError(f"{path!r}: {error}") from None


def parse_config(content: bytes, folder: str) -> Config:
    try:
        document = tomllib.loads(content.decode(json.detect_encoding(content)))
        json.dumps(document, default=str)  # Refuses what is too deep or too long for a message.
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"it is not TOML: {error}") from None
    flags = _checked(document, _FLAGS, "", folder)
    tables = flags.pop("models", {})
    if len(tables) > limits.MODELS:
        raise past_limit("models", len(tables), limits.MODELS)
    return Config(
        folder, flags, {name: _model(name, table, folder) for name, table in tables.items()}
    )


def _model(name: str, table: object, folder: str) -> ModelTable:
    place = f"models.{_spelled(check_name(name))}"
    if not isinstance(table, dict):
        raise InvalidArgumentError(
            f'{place} must be a table; write [{place}], and path = "..." below it'
        )
    if ("path" in table) == ("factory" in table):
        _checked(table, _OF_A_FILE | _OF_AN_OBJECT, f"{place}.", folder)  # One may be misspelt.
        raise InvalidArgumentError(f"{place} needs either a path or a factory")
    keys = _OF_A_FILE if "path" in table else _OF_AN_OBJECT
    return ModelTable(place, _checked(table, keys, f"{place}.", folder))


def _checked(
    table: Mapping[str, Any], kinds: Mapping[str, _Kind], prefix: str, folder: str
) -> dict[str, Any]:
    checked = {}
    for spelling, value in table.items():
        key, place = spelling.replace("-", "_"), prefix + _spelled(spelling)
        if key not in kinds:
            advice = _advice(key, value, kinds, prefix)
            raise InvalidArgumentError(f"{place} is an unknown key{advice}")
        if key in checked:
            raise InvalidArgumentError(f"{place} is given twice, with - and with _")
        _check_type(place, value, kind := kinds[key])
        try:
            checked[key] = _located(kind, kind.convert(value), folder)
        except (TypeError, ValueError, argparse.ArgumentTypeError) as error:
            raise InvalidArgumentError(f"{place}: {error}") from None
    return checked


def _check_type(place: str, value: Any, kind: _Kind) -> None:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if type(value) in kind.types and all(isinstance(item, kind.items) for item in items):
        return
    advice = ""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+|true|false", value):
        advice = "; leave out the quotes"
    elif dict in kind.types and any(isinstance(item, dict) for item in items):
        advice = "; put quotes around a name that has a dot"
    shown = json.dumps(value, default=str)[:80]
    raise InvalidArgumentError(f"{place} must be {kind.description}, not {shown}{advice}")


def _located(kind: _Kind, value: Any, folder: str) -> Any:
    if kind is _OPTIONS:
        json.dumps(value)  # Refuses a date.
        return portable_options(value, folder)
    if kind is not _PATH and kind is not _SOCKET:
        return value
    if not (path := value.removeprefix("unix:") if kind is _SOCKET else value) or "\0" in path:
        raise ValueError("a path cannot be empty, or hold a null byte")
    if kind is _SOCKET and path == value and re.fullmatch(r"[^/]*:\d+", value):
        raise ValueError("it is a Unix socket; for TCP, use listen or http")
    return "unix:" * (kind is _SOCKET) + os.path.join(folder, os.path.expanduser(path))


def _advice(key: str, value: object, kinds: Mapping[str, _Kind], prefix: str) -> str:
    if key in _OF_A_FILE or key in _OF_AN_OBJECT:
        if not prefix:
            return " here; it belongs in a table [models.NAME]"
        return f" here; it is for a model with a {'path' if key in _OF_A_FILE else 'factory'}"
    if key in _FLAGS:
        return " here; it is the server's, so it belongs above the first table"
    if key == "transport":
        return " here; each client chooses its own"
    if prefix and isinstance(value, dict) and value.keys() & {"path", "factory"}:
        return "; put quotes around a name that has a dot"
    return suggestion(key, kinds) or f"; the keys are {', '.join(kinds)}"


def _spelled(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else json.dumps(key[:300])
