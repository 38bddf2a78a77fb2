"""Turns what a caller passes into an array of a model's dtype, without loss. No I/O."""

import sys
from typing import Any

import numpy as np

from nnburst_shared.contract.elements import STRING, name_of
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.structures import encode_structure
from nnburst_shared.contract.types import Array, TensorSpec

_FAMILIES = {"b": "bool", "i": "int", "u": "int", "f": "float", "c": "complex"}


class OnGpuError(InvalidArgumentError):
    """`Model.run` catches it, and takes the tensor after all."""


def coerce(spec: TensorSpec, value: Any) -> Array:
    if getattr(value, "is_cuda", None) is True and "torch" in sys.modules:
        raise OnGpuError(f"input {spec.name!r} is on a GPU; use Model.run, or pass its .cpu()")
    if spec.value_type:
        return encode_structure(spec.name, value)
    try:
        if spec.dtype.hasobject:
            return _strings(spec, value)
        array = _as_array(value)
        if array.dtype == spec.dtype:
            return array
        return _from_numbers(spec, value, array) if _is_untyped(value) else _widen(spec, array)
    except InvalidArgumentError:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError, OverflowError) as error:
        raise InvalidArgumentError(
            f"input {spec.name!r} expects an array of {name_of(spec.dtype)}, got a "
            f"{type(value).__name__} that is none: {error}"
        ) from None


def _as_array(value: Any) -> Array:
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _is_untyped(value: Any) -> bool:
    """Python's numbers, and lists of them, have no dtype to lose."""
    if isinstance(value, list | tuple | range):
        return all(map(_is_untyped, value))
    return isinstance(value, int | float | complex)


def _widen(spec: TensorSpec, array: Array) -> Array:
    if array.dtype.kind in "OSU":
        raise InvalidArgumentError(
            f"input {spec.name!r} expects {spec.dtype}, got text or None among its values; "
            "give numbers, without quotes"
        )
    family = _FAMILIES.get(array.dtype.kind)
    if family and family == _FAMILIES.get(spec.dtype.kind) and np.can_cast(array.dtype, spec.dtype):
        return array.astype(spec.dtype)
    raise InvalidArgumentError(
        f"input {spec.name!r} expects {spec.dtype}, got {array.dtype}; "
        f"if that is meant, convert it with .astype('{spec.dtype}')"
    )


def _from_numbers(spec: TensorSpec, value: Any, numbers: Array) -> Array:
    """Floats round to the model's precision. Any other change of value is refused."""
    if numbers.dtype.kind == "c" != spec.dtype.kind:
        return _widen(spec, numbers)
    if spec.dtype.kind in "iu":
        # As objects, since NumPy makes floats of a list of large and small integers.
        numbers = np.array(value, object)
    with np.errstate(all="ignore"):
        array = numbers.astype(spec.dtype)
        if "float" in spec.dtype.name or spec.dtype.kind == "c":
            changed = np.isfinite(numbers) & ~np.isfinite(array)
        else:
            changed = array.astype(object) != numbers
    if np.any(changed):
        raise InvalidArgumentError(
            f"input {spec.name!r} expects {spec.dtype}, which cannot hold {numbers[changed][0]}"
        )
    return array


def _strings(spec: TensorSpec, value: Any) -> Array:
    array = np.array(value, STRING)
    items = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    for item in items:
        if not isinstance(item, str):
            raise InvalidArgumentError(
                f"input {spec.name!r} expects strings, got {type(item).__name__}"
            )
        item.encode()  # Lone surrogates have no UTF-8.
    return np.array(items, STRING).reshape(array.shape)
