"""Element types, and how tensors lie in a pool."""

import math
import struct
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from .errors import InvalidArgumentError
from .types import Array, Shape

STRING = np.dtype(object)
ALIGNMENT = 64
IS_NUMPY_1 = np.__version__.startswith("1.")
_LENGTH = struct.Struct("<I")


def dtype_named(name: str) -> np.dtype[Any]:
    """The dtype for the lower-case name of an ElementType."""
    if name == "string":
        return STRING
    if name not in np.sctypeDict:
        import_module("ml_dtypes")  # Teaches NumPy bfloat16, float8 and int4; slow to import.
    return np.dtype(name)


def name_of(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.hasobject else dtype.name


def byte_size(dtype: np.dtype[Any], shape: Shape) -> int:
    """A tensor's size; for strings, the least that it can be."""
    return math.prod(shape) * (_LENGTH.size if dtype.hasobject else dtype.itemsize)


def is_foreign(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of the types that NumPy lacks, such as bfloat16."""
    return dtype.type.__module__ != "numpy"


def array_of(numbers: Sequence[Any], dtype: np.dtype[Any]) -> Array:
    """Raises OverflowError for an integer that does not fit. NumPy 1 would wrap it around."""
    if IS_NUMPY_1 and dtype.kind in "iu" and numbers:
        for number in min(numbers), max(numbers):
            if not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
                raise OverflowError(f"Python integer {number} out of bounds for {dtype}")
    return np.array(numbers, dtype)


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def encode_strings(strings: Array) -> bytes:
    encoded = [string.encode() for string in strings.flat]
    return b"".join(_LENGTH.pack(len(string)) + string for string in encoded)


def decode_strings(region: memoryview, shape: Shape) -> Array:
    strings = []
    end = 0
    try:
        for _ in range(math.prod(shape)):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(region, end)[0]
            if end > len(region):
                raise ValueError("it runs past the end of the region")
            strings.append(str(region[start:end], "utf-8"))
    except (struct.error, ValueError) as error:
        raise InvalidArgumentError(
            f"string {len(strings)} is not a uint32 length followed by UTF-8: {error}"
        ) from None
    return np.array(strings, STRING).reshape(shape)
