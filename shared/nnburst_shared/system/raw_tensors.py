"""Tensors at an address, laid out as ONNX has them: types of under 8 bits are packed."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..contract.elements import dtype_named, name_of
from ..contract.types import Array

_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}


@functools.cache
def onnx_type(dtype: np.dtype[Any]) -> int:
    from ..proto import hal_pb2 as pb  # A shared object's worker may have no protobuf.

    return pb.ElementType.Value(name_of(dtype).upper())


@functools.cache
def dtype_of_onnx_type(number: int) -> np.dtype[Any]:
    from ..proto import hal_pb2 as pb

    return dtype_named(pb.ElementType.Name(pb.ElementType.ValueType(number)).lower())


def is_plain_memory(dtype: np.dtype[Any]) -> bool:
    """Whether ONNX lays this type out as NumPy does."""
    return not dtype.hasobject and dtype.name not in _PACKED_BITS


def stored_bytes(dtype: np.dtype[Any], shape: Sequence[int]) -> int:
    return -(-math.prod(shape) * _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize) // 8)


def read_at(address: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """A view of that memory. A packed type is copied."""
    count, raw = math.prod(shape), _bytes_at(address, stored_bytes(dtype, shape))
    if bits := _PACKED_BITS.get(dtype.name):
        low_bits = np.unpackbits(raw, count=count * bits, bitorder="little").reshape(count, bits)
        raw = np.packbits(low_bits, axis=1, bitorder="little")
    return raw.view(dtype).reshape(shape)


def write_at(address: int, array: Array) -> None:
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if bits := _PACKED_BITS.get(array.dtype.name):
        low_bits = np.unpackbits(raw[:, None], axis=1, count=bits, bitorder="little")
        raw = np.packbits(low_bits, bitorder="little")
    _bytes_at(address, raw.size)[...] = raw


def _bytes_at(address: int, size: int) -> Array:
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, np.uint8)
