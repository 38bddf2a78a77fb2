"""Element types that NumPy lacks, which cross into the engine as raw OrtValues."""

from typing import Any

import numpy as np
import onnxruntime as ort

from nnburst_shared.contract.elements import is_foreign
from nnburst_shared.contract.types import Array
from nnburst_shared.system.raw_tensors import onnx_type, read_at, write_at


def to_value(array: Array) -> ort.OrtValue:
    """It may be a view of the array."""
    if not is_foreign(array.dtype):
        return ort.OrtValue.ortvalue_from_numpy(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), onnx_type(array.dtype))
    write_at(value.data_ptr(), array)
    return value


def from_value(value: ort.OrtValue, dtype: np.dtype[Any]) -> Array:
    is_raw = is_foreign(dtype)
    return np.array(read_at(value.data_ptr(), dtype, value.shape()) if is_raw else value.numpy())
