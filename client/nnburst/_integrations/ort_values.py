"""Converts between onnxruntime's OrtValues and arrays. Whoever has one has imported the engine."""

from importlib import import_module
from typing import Any

import numpy as np

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Array
from nnburst_shared.system.raw_tensors import dtype_of_onnx_type, onnx_type, read_at, write_at


def engine_module() -> Any:
    """The module from which onnxruntime's Python classes take its native ones."""
    return import_module("onnxruntime.capi._pybind_state")


def is_value(value: object) -> bool:
    return hasattr(value, "is_tensor_sequence")


def array_of(value: Any) -> Array:
    """It may be a view, which lasts as long as the value."""
    if not value.is_tensor():
        raise InvalidArgumentError(
            f"nnburst cannot honour an OrtValue of {value.data_type()}; pass it in Python's form"
        )
    dtype = dtype_of_onnx_type(value.element_type())
    if dtype.hasobject or value.device_name().lower() != "cpu":
        copied: Array = value.numpy()
        return copied
    return read_at(value.data_ptr(), dtype, value.shape())


def native_value(name: str, result: object) -> Any:
    """A new value of the engine's native class."""
    if not isinstance(result, np.ndarray) or result.dtype.hasobject:
        raise InvalidArgumentError(
            f"nnburst cannot honour a request for {name!r} as an OrtValue, since Python can make "
            "only tensors of numbers; use run, or copy_outputs_to_cpu"
        )
    make = import_module("onnxruntime").OrtValue.ortvalue_from_shape_and_type
    value = make(list(result.shape), onnx_type(result.dtype))
    write_at(value.data_ptr(), result)
    return value._get_c_value()  # noqa: SLF001


def native_vector(values: list[Any]) -> Any:
    vector = engine_module().OrtValueVector()
    for value in values:
        vector.push_back(value)
    return vector
