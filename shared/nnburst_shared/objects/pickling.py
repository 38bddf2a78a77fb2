"""Pickles a call's values, with their arrays and tensors out of band."""

import copyreg
import pickle
from pickle import PickleBuffer
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
from numpy import ndarray

from ..contract.types import Array
from .classes import reduce_class
from .tensors import is_plain_tensor, is_tensor, rebuild_tensor, tensor_bytes

_dump = pickle.Pickler.dump
_out_of_band: Any = PickleBuffer
_DTYPE_NAMES = {np.dtype(code): code for code in "?bBhHiIlLefdFD"}
_INLINE_BYTES = 2048
_LARGE_PICKLE_BYTES = 16 << 10


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For one thread at a time. In a worker it brings tensors to the host, and out of autograd."""

    def __init__(self, is_in_worker: bool) -> None:
        self._is_in_worker = is_in_worker
        self._pieces: list[bytes] = []
        self._buffers: list[PickleBuffer] = []
        super().__init__(SimpleNamespace(write=self._pieces.append), 5, self._buffers.append)

    def dumps(self, value: object) -> tuple[bytes, list[PickleBuffer]]:
        pieces, buffers = self._pieces, self._buffers
        try:
            _dump(self, value)
            pickled = pieces[0] if len(pieces) == 1 else b"".join(pieces)
            if len(pickled) > _LARGE_PICKLE_BYTES:
                self.memo: Any = {}  # Clearing keeps its size, for which later calls would pay.
            return pickled, buffers.copy()
        finally:
            self.clear_memo()
            pieces.clear()
            buffers.clear()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is ndarray:
            return _reduce_array(value)
        if value is _array:
            return NotImplemented
        if kind is FunctionType:
            self.globals_ref.clear()  # It is keyed by addresses, which do not last between calls.
        elif isinstance(value, BaseException):
            return _reduce_exception(value)
        elif is_tensor(value):
            return self._reduce_tensor(value)
        reduced = super().reducer_override(value)
        is_by_value = reduced is not NotImplemented and isinstance(value, type)
        return reduce_class(value) if is_by_value and value.__module__ != "builtins" else reduced

    def _reduce_tensor(self, tensor: Any) -> Any:
        if not is_plain_tensor(tensor):
            is_moved = self._is_in_worker and tensor.is_cuda
            return tensor.detach().cpu().__reduce_ex__(5) if is_moved else NotImplemented
        # A result's graph stays behind, so `backward` must fail and not train nothing.
        needs_grad = tensor.requires_grad and (tensor.is_leaf or not self._is_in_worker)
        return rebuild_tensor, (
            _out_of_band(tensor_bytes(tensor)),
            str(tensor.dtype).removeprefix("torch."),
            tuple(tensor.shape),
            "cpu" if self._is_in_worker else str(tensor.device),
            needs_grad,
            type(tensor).__name__ == "Parameter",
        )


def _array(shape: tuple[int, ...], dtype: str, content: Any) -> Array:
    return ndarray(shape, dtype, content)


# A number is much quicker to look up than a name. This one spells "nnb".
copyreg.add_extension(__name__, _array.__name__, 0x6E6E62)


def _reduce_array(array: Array) -> Any:
    dtype, flags = array.dtype, array.flags
    name = _DTYPE_NAMES.get(dtype) if dtype.metadata is None else None
    if name and flags.c_contiguous:
        # A buffer of its own costs more than copying a small array twice.
        base: object = array.base
        is_private = base is None or type(base) is bytearray
        is_inline = is_private and array.nbytes <= _INLINE_BYTES
        return _array, (
            array.shape,
            name,
            bytearray(array.data) if is_inline else _out_of_band(array),
        )
    if dtype.hasobject:
        return NotImplemented
    if not array.nbytes:
        return ndarray, (array.shape, dtype)
    order: Any = "F" if flags.f_contiguous else "C"
    content = _out_of_band(array.ravel(order).view(np.uint8))
    return ndarray, (array.shape, dtype, content, 0, None, order)


def _reduce_exception(error: BaseException) -> Any:
    """Pickle would call the class with `args`, which most constructors in Python do not take."""
    kind = type(error)
    has_own_way = kind in copyreg.dispatch_table or any(
        isinstance(getattr(kind, name), FunctionType) for name in ("__reduce__", "__reduce_ex__")
    )
    if has_own_way or not isinstance(kind.__init__, FunctionType):
        return NotImplemented
    reduced: Any = error.__reduce__()
    _, arguments, *state = reduced
    return _rebuild_exception, (kind, arguments), *state


def _rebuild_exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = built_in.__new__(kind, *arguments)
    built_in.__init__(error, *arguments)
    return error
