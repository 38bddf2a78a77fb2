"""Reads a command's inputs from .npy, .npz and JSON files."""

import argparse
import io
import json
import os
import sys
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnburst_shared.contract import defaults, strict_json
from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.contract.types import TensorSpec

from .._api.model import Model

_NUMPY_MARKS = (b"\x93NUMPY", b"PK")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file, or a served model's name")
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="[NAME=]FILE",
        help=".npy, .npz or JSON; - is standard input. NAME is needless for a model's only input, "
        "an .npz, or a JSON object",
    )
    parser.add_argument("--device", default=defaults.DEVICE, help="default: cpu, or a name's own")


def read_inputs(arguments: Sequence[str], model: Model) -> dict[str, Any]:
    names = [spec.name for spec in (*model.inputs, *model.optional_inputs)]
    pairs: list[tuple[str, Any]] = []
    for argument in arguments:
        name, path = _split(argument, names)
        value = _read(path)
        if not isinstance(value, dict):
            if name is None and len(model.inputs) != 1:
                raise InvalidArgumentError(
                    f"say which input {path!r} is, as NAME=FILE; the model has {names}"
                )
            pairs.append((model.inputs[0].name if name is None else name, value))
        elif name is None:
            if list(value) == ["arr_0"] and len(model.inputs) == 1:  # As np.savez(file, x) saves.
                value = {model.inputs[0].name: value["arr_0"]}
            pairs += value.items()
        elif name in value or len(value) == 1:
            pairs.append((name, value.get(name, next(iter(value.values())))))
        else:
            raise InvalidArgumentError(f"{path!r} holds {list(value)}, and none is {name!r}")
    specs = {spec.name: spec for spec in (*model.inputs, *model.optional_inputs)}
    return _distinct((name, _with_floats(value, specs.get(name))) for name, value in pairs)


def _with_floats(value: Any, spec: TensorSpec | None) -> Any:
    """Reads NaN and the infinities, where JSON is for an input that holds floats."""
    if spec and spec.value_type:
        has_floats = "float" in spec.value_type or "double" in spec.value_type
        is_absent = value is None and spec.value_type.startswith("optional")
        return strict_json.read_floats(value) if has_floats and not is_absent else value
    has_floats = bool(spec and ("float" in spec.dtype.name or spec.dtype.kind == "c"))
    return strict_json.read_floats(value) if has_floats else value


def _split(argument: str, names: Sequence[str]) -> tuple[str | None, str]:
    """Both a name and a path may hold "=", so the model's names decide."""
    for name in sorted(names, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, argument[len(name) + 1 :]
    if "=" not in argument or os.path.exists(argument):
        return None, argument
    name, _, path = argument.partition("=")
    return name, path


def _read(path: str) -> Any:
    with os_errors(f"cannot read {path!r}", InvalidArgumentError):
        content = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    try:
        if not content.startswith(_NUMPY_MARKS):
            return json.loads(content, object_pairs_hook=_distinct)
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, MemoryError, RecursionError, zipfile.BadZipFile, zlib.error) as e:
        raise InvalidArgumentError(f"cannot read {path!r} as .npy, .npz or JSON: {e}") from None


def _distinct(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise InvalidArgumentError(f"{name!r} is given twice")
        values[name] = value
    return values
