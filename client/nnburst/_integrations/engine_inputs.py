"""Converts a session's inputs by onnxruntime's rules, which differ from `Model.run`'s. No I/O."""

import operator
import re
from numbers import Number
from typing import Any

import numpy as np

from nnburst_shared.contract.elements import STRING, dtype_named, is_foreign, name_of
from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.types import Array, TensorSpec

from .engine_errors import as_engine_error

_OPTIONAL_TENSOR = re.compile(r"optional\(tensor\((\w+)\)\)")
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def as_engine_takes(spec: TensorSpec, value: Any) -> Any:
    """Returns a value that `Model.run` passes on unchanged, or raises as the engine does."""
    try:
        if isinstance(value, np.ndarray):
            return _checked(spec, _tensor(value))
        if isinstance(value, list) and (dtype := _dtype_for_lists(spec)):
            return value if is_foreign(dtype) else _tensor(np.array(value, dtype))
        if spec.value_type:
            return _structure(value)
        if isinstance(value, dict) and value:
            raise _unexpected_type(spec, "a map")
        raise TypeError("give an array or a list")
    except Error:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        message = f"input {spec.name!r} cannot be made from this {type(value).__name__}: {error}"
        raise as_engine_error(InvalidArgumentError(message), "RuntimeError") from None


def contiguous(value: Any) -> Any:
    """An array as the engine keeps it: its present shape, and a copy unless it is contiguous."""
    return np.asarray(value, order="C").view() if isinstance(value, np.ndarray) else value


def _dtype_for_lists(spec: TensorSpec) -> np.dtype[Any] | None:
    if not spec.value_type:
        return spec.dtype
    found = _OPTIONAL_TENSOR.fullmatch(spec.value_type)
    return dtype_named(_NUMPY_NAMES.get(found[1], found[1])) if found else None


def _checked(spec: TensorSpec, array: Array) -> Array:
    if spec.value_type or array.dtype == spec.dtype:  # The engine itself checks the first.
        return array
    if array.dtype.kind not in "biufO" or array.dtype.itemsize > 8 or is_foreign(array.dtype):
        raise TypeError(f"expected {name_of(spec.dtype)}, got {array.dtype}")
    raise _unexpected_type(spec, str(array.dtype))


def _unexpected_type(spec: TensorSpec, found: str) -> Error:
    expected = f"Input {spec.name!r} expects {name_of(spec.dtype)}"
    return InvalidArgumentError(f"Unexpected input data type. {expected}, got {found}")


def _tensor(given: object) -> Array:
    if not isinstance(given, np.ndarray):
        raise TypeError(f"a sequence holds arrays, not {type(given).__name__}")
    array, texts = np.asarray(given), list[str]()
    match array.dtype.kind:
        case "O" if not {*map(type, array.flat)} <= {str}:
            texts += map(str, array.flat)
        case "U":
            texts += (text.partition("\0")[0] for text in array.ravel().tolist())
        case "S":
            texts += (text.partition(b"\0")[0].decode() for text in array.ravel().tolist())
        case "V" if not is_foreign(array.dtype):
            texts += (item.tobytes().decode() for item in array.flat)
        case _:
            return array
    return np.array(texts, STRING).reshape(array.shape)


def _structure(value: Any) -> Any:
    if isinstance(value, dict):
        return _map(value)
    if (items := list(value)) and all(isinstance(item, dict) for item in items):
        return list(map(_map, items))
    if not isinstance(value, list):
        raise TypeError("give an array, a list or a dict")
    return list(map(_tensor, items))


def _map(given: dict[Any, Any]) -> dict[Any, float]:
    """The first key decides the type of all."""
    if not given or any(isinstance(number, str | bytes) for number in given.values()):
        raise TypeError("a map needs at least one entry, and numbers as its values")
    if isinstance(first := next(iter(given)), str):
        return {str(key): float(number) for key, number in given.items()}
    if not isinstance(first, Number):
        raise TypeError(f"a map's keys are strings or integers, not {type(first).__name__}")
    return {operator.index(key): float(number) for key, number in given.items()}
