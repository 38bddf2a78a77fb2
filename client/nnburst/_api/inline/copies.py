"""Copies values as a call to a worker would, and fails where that would.

Classes, modules and a function's globals are not copied, so `mock.patch` reaches them. Nor are
mocks, so a test sees their calls.
"""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from nnburst_shared.objects.pickling import ValuePickler
from nnburst_shared.objects.staying import is_data

from ..._calls import slabs

Load = Callable[[Callable[[Any], Any]], Any]
"""Makes the copy. Its argument gives what takes the place of each value that was not copied."""


def mock_class() -> Any:
    return getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())


def is_mock(value: object) -> bool:
    return issubclass(type(value), mock_class())


def dump(value: object, replaced: Mapping[int, object], is_result: bool = False) -> Load:
    """`replaced` has a stand-in for each value that is to stay, by its `id`."""
    pickler = _Pickler(replaced, is_result)
    pickled, buffers = pickler.dumps(value)
    kept, copies = pickler.kept, [bytearray(buffer.raw()) for buffer in buffers]

    def load(resolve: Callable[[Any], Any]) -> Any:
        unpickler = _Unpickler(io.BytesIO(pickled), buffers=copies)
        unpickler.kept = list(map(resolve, kept))
        return unpickler.load()

    return load


class _Unpickler(pickle.Unpickler):
    kept: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.kept[index]


class _Pickler(ValuePickler):
    def __init__(self, replaced: Mapping[int, object], is_result: bool) -> None:
        super().__init__()
        self.kept: list[Any] = []
        self.brings_tensors_to_host = is_result
        self._replaced = replaced

    def persistent_id(self, value: Any) -> int | None:
        if id(value) not in self._replaced and not self._stays(value):
            return None
        self.kept.append(self._replaced.get(id(value), value))
        return len(self.kept) - 1

    def reduce_object(self, value: Any) -> Any:
        if type(value) is not FunctionType:
            return super().reduce_object(value)
        contents = {}
        for at, cell in enumerate(value.__closure__ or ()):
            with suppress(ValueError):  # It is empty.
                contents[at] = cell.cell_contents
        return _with_new_cells, (_Original(value),), contents, None, None, _fill_cells

    def _stays(self, value: Any) -> bool:
        kind = type(value)
        if kind is FunctionType:
            return not value.__closure__ or is_data(value)
        if kind is np.ndarray:  # A method's writes to an array from `empty` reach its caller.
            return not self.brings_tensors_to_host and slabs.slab_of(value) is not None
        is_proxy = hasattr(kind, "__nnburst_reduce_for__")
        return is_proxy or issubclass(kind, type | ModuleType | _Original) or is_mock(value)


class _Original:
    def __init__(self, function: FunctionType) -> None:
        self.function = function


def _with_new_cells(original: _Original) -> Any:
    old = original.function
    cells = tuple(CellType() for _ in old.__closure__ or ())
    new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
    new.__kwdefaults__ = old.__kwdefaults__
    return functools.update_wrapper(new, old)


def _fill_cells(function: Any, contents: dict[int, Any]) -> None:
    for at, value in contents.items():
        function.__closure__[at].cell_contents = value
