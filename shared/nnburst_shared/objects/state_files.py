"""A `state_dict` in a file. Drivers store such files, so the layout must not change. No I/O.

It starts with two lengths: that of a JSON table, and that of a pickle. Both follow. The pickle is
the mapping, with None for each array or tensor that is in the table. An entry of the table is a
key, a type's name, a shape, and an offset from the first multiple of 64 after the pickle.
"""

import copy
import json
import math
import pickle
import struct
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from ..contract.elements import dtype_named
from ..contract.errors import InvalidArgumentError
from ..contract.types import Array
from .tensors import find_torch, is_plain_tensor, write_tensor

_LENGTHS = struct.Struct("<QQ")
_ALIGNMENT = 64
_TENSOR = "torch."


class PackedState:
    def __init__(self, state: Mapping[str, Any]) -> None:
        from . import portable  # Slow to import, and only objects need it.

        rest = copy.copy(state) if isinstance(state, dict) else dict(state)
        self._table: list[tuple[str, str, tuple[int, ...], int]] = []
        self._state, end = state, 0
        for key, value in state.items():
            is_array = type(value) is np.ndarray and value.dtype.kind in "biufc"
            if (is_array or is_plain_tensor(value)) and value.nbytes:
                dtype = value.dtype.str if is_array else str(value.dtype)
                self._table.append((key, dtype, tuple(value.shape), end))
                rest[key], end = None, _aligned(end + value.nbytes)
        try:
            table, pickled = json.dumps(self._table).encode(), portable.dumps(rest)
        except Exception as error:
            raise InvalidArgumentError(f"the state cannot be pickled: {error}") from None
        self._head = _LENGTHS.pack(len(table), len(pickled)) + table + pickled
        self.size = _aligned(len(self._head)) + end

    def write(self, memory: Array) -> None:
        memory.data[: len(self._head)] = self._head
        elements = memory[_aligned(len(self._head)) :]
        for key, dtype, shape, offset in self._table:
            if type(value := self._state[key]) is np.ndarray:
                np.copyto(np.ndarray(shape, dtype, elements, offset), value)
            else:
                write_tensor(value, elements[offset : offset + value.nbytes])


def read_state(memory: Array) -> MutableMapping[str, Any]:
    """The arrays and tensors of its table are views of the memory."""
    table_bytes, pickle_bytes = _LENGTHS.unpack_from(memory.data)
    table_end = _LENGTHS.size + table_bytes
    state: MutableMapping[str, Any] = pickle.loads(memory.data[table_end:][:pickle_bytes])
    elements = memory[_aligned(table_end + pickle_bytes) :]
    for key, *place in json.loads(bytes(memory.data[_LENGTHS.size : table_end])):
        state[key] = _view(elements, *place)
    return state


def _view(elements: Array, dtype: str, shape: Any, offset: int) -> Any:
    if not dtype.startswith(_TENSOR):
        return np.ndarray(shape, dtype, elements, offset)
    if not (torch := find_torch()):
        return np.ndarray(shape, dtype_named(dtype.removeprefix(_TENSOR)), elements, offset)
    kind, count = getattr(torch, dtype.removeprefix(_TENSOR)), math.prod(shape)
    return torch.frombuffer(elements, dtype=kind, count=count, offset=offset).view(shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
