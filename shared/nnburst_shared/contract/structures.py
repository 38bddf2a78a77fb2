"""Sequences, maps and optionals, which travel as one string of JSON. hal.proto has the form."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from .elements import STRING, dtype_named, name_of
from .errors import InvalidArgumentError
from .types import Array


def encode_structure(name: str, value: Any) -> Array:
    """Returns a scalar string tensor."""
    try:
        return np.array(json.dumps(_to_json(value)), STRING)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"{name!r} takes arrays, lists, dicts, numbers, strings and None: {error}"
        ) from None


def decode_structure(name: str, text: Array) -> Any:
    try:
        return json.loads(text.item(), object_hook=_from_json)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name!r} is no encoded sequence or map: {error!r}") from None


def _to_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {"keys": _to_json(list(value)), "values": _to_json(list(value.values()))}
    if isinstance(value, list | tuple):
        return [item if type(item) in (int, float, str) else _to_json(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        return {"type": "string", "shape": array.shape, "data": texts}
    content = base64.b64encode(array.astype(array.dtype.newbyteorder("="), copy=False).tobytes())
    return {"type": name_of(array.dtype), "shape": array.shape, "data": content.decode()}


def _from_json(fields: dict[str, Any]) -> Any:
    if "keys" in fields:
        return dict(zip(fields["keys"], fields["values"], strict=True))
    dtype, data = dtype_named(fields["type"]), fields["data"]
    if dtype.hasobject:
        return np.array(data, STRING).reshape(fields["shape"])
    return np.frombuffer(bytearray(base64.b64decode(data)), dtype).reshape(fields["shape"])
