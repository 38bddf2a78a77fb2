"""Element types that NumPy lacks, which cross into the engine as raw OrtValues."""

import ctypes
import functools
import math
from typing import Any

import numpy as np
import onnxruntime as ort

from nnburst_shared.contract.elements import name_of
from nnburst_shared.contract.types import Array
from nnburst_shared.proto import hal_pb2 as pb

_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}


@functools.cache
def onnx_type(dtype: np.dtype[Any]) -> int:
    return pb.ElementType.Value(name_of(dtype).upper())


def is_foreign(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ != "numpy"


def is_plain_memory(dtype: np.dtype[Any]) -> bool:
    """Whether the engine lays this type out as NumPy does."""
    return not dtype.hasobject and dtype.name not in _PACKED_BITS


def to_value(array: Array) -> ort.OrtValue:
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), onnx_type(array.dtype))
    raw = array.reshape(-1).view(np.uint8)
    if bits := _PACKED_BITS.get(array.dtype.name):
        low_bits = np.unpackbits(raw[:, None], axis=1, count=bits, bitorder="little")
        raw = np.packbits(low_bits, bitorder="little")
    ctypes.memmove(value.data_ptr(), raw.ctypes.data, raw.size)
    return value


def from_value(value: ort.OrtValue, dtype: np.dtype[Any]) -> Array:
    if not is_foreign(dtype):
        return np.array(value.numpy())
    count = math.prod(value.shape())
    raw = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint8)
    if bits := _PACKED_BITS.get(dtype.name):
        low_bits = np.unpackbits(raw, count=count * bits, bitorder="little").reshape(count, bits)
        raw = np.packbits(low_bits, axis=1, bitorder="little")
    return raw.view(dtype).reshape(value.shape())
