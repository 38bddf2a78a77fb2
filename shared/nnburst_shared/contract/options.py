"""An engine's options: JSON, and beside it the bytes of any tensors among them."""

import json
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from .elements import dtype_named, round_up
from .errors import InvalidArgumentError
from .types import Array

RUN_OPTIONS_EXTENSION = "org.onnxruntime.run_options"
"""Its hint 0 is JSON with the "attributes" and config "entries" of ONNX Runtime's RunOptions."""

_MARK = "$tensor"


class EncodedOptions(NamedTuple):
    text: str
    tensors: dict[int, Array]
    """By their offsets in the data."""
    data_size: int


def encode_options(options: Mapping[str, object]) -> EncodedOptions:
    """Equal options give equal text and data, in whatever order they were given."""
    tensors: dict[int, Array] = {}
    size = 0

    def convert(value: Any) -> Any:
        nonlocal size
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, set | frozenset):
            return sorted(value)
        if isinstance(value, bytes | bytearray | memoryview):
            value = np.frombuffer(value, np.uint8)
        if not hasattr(value, "__array__"):
            return (
                value.value if isinstance(value, Enum) else int(value)
            )  # pybind's enums are ints.
        if (array := np.asarray(value)).dtype.kind in "OSUV" and array.dtype.isbuiltin != 2:
            raise TypeError(f"a tensor among them must hold numbers, not {array.dtype}")
        offset, size = size, size + round_up(max(1, array.nbytes))
        tensors[offset] = array
        return {_MARK: array.dtype.name, "shape": array.shape, "offset": offset}

    text = json.dumps(options, default=convert, sort_keys=True) if options else ""
    return EncodedOptions(text, tensors, size)


def decode_options(text: str, data: Array) -> dict[str, Any]:
    """Its tensors are views of `data`."""

    def convert(fields: dict[str, Any]) -> Any:
        if _MARK not in fields:
            return fields
        try:
            if (dtype := dtype_named(fields[_MARK])).hasobject:
                raise TypeError("it holds no numbers")
            return np.ndarray(fields["shape"], dtype, data, fields["offset"])
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"a tensor of the options is malformed: {error}") from None

    options: dict[str, Any] = json.loads(text or "{}", object_hook=convert)
    return options
