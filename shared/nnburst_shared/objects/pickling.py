"""Pickles a call's values, with their arrays and tensors out of band."""

import copyreg
import itertools
import operator
import pickle
from collections.abc import Sequence
from pickle import PickleBuffer
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from numpy import ndarray

from ..contract.types import Array
from .classes import reduce_class
from .nesting import Folded, reduce_guarded, unfold
from .portable import PortablePickler, reduce_portably
from .scripts import make_function, name_in_main
from .tensors import (
    copy_tensor,
    destination,
    is_plain_tensor,
    is_tensor,
    is_tensor_content,
    shared_span,
    span_of,
    tensor_bytes,
    view_tensor,
)

_dump = pickle.Pickler.dump
_out_of_band: Any = PickleBuffer
_DTYPE_NAMES = {np.dtype(code): code for code in "?bBhHiIlLefdFD"}
_SCALAR_CODES = {dtype.type: code for dtype, code in _DTYPE_NAMES.items()}
_INLINE_BYTES = 2048
_LARGE_PICKLE_BYTES = 16 << 10


class ValuePickler(PortablePickler):
    """For one thread at a time. The client and the worker each have a subclass."""

    brings_tensors_to_host = False
    """If so it also takes them out of autograd."""
    is_for_worker = False
    apart: Sequence[Array] = ()
    """These get buffers of their own, however small. The pickle then hides no values of theirs."""

    def __init__(self) -> None:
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
            self.globals_ref.clear()  # It is keyed by addresses, which do not last between calls.

    def reducer_override(self, value: Any) -> Any:
        if type(value) is ndarray:
            return self._reduce_array(value)
        if type(value) is Folded:
            return unfold, tuple(value)
        if value is _array or value is unfold or value is _scalar:
            return NotImplemented
        if code := _SCALAR_CODES.get(type(value)):
            return _scalar, (code, value.tobytes())
        return reduce_portably(value) or self.reduce_object(value)

    def reduce_object(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            return _reduce_exception(value)
        if is_tensor(value):
            return self._reduce_tensor(value)
        if isinstance(value, list | dict) and (guarded := reduce_guarded(value)):
            return guarded
        reduced = self.reduce_code(value)
        if reduced is NotImplemented or value.__module__ == "builtins":
            return reduced
        if isinstance(value, type):
            return reduce_class(value, reduced, self.is_for_worker)
        if self.is_for_worker and (name := name_in_main(value)):
            return make_function, (name, *reduced[:2]), *reduced[2:]
        return reduced

    def is_shared(self, address: int) -> bool:
        """Whether that memory is from `empty`, so that the caller must see what a call writes."""
        return False

    def _reduce_array(self, array: Array) -> Any:
        dtype, flags = array.dtype, array.flags
        name = _DTYPE_NAMES.get(dtype) if dtype.metadata is None else None
        if name and flags.c_contiguous:
            # A buffer of its own costs more than copying a small array twice.
            base: object = array.base
            is_private = base is None or type(base) is bytearray or not self.is_for_worker
            is_inline = array.nbytes <= _INLINE_BYTES and (is_private or is_tensor_content(array))
            if is_inline and self.apart:
                is_inline = not any(map(operator.is_, self.apart, itertools.repeat(array)))
            content = bytearray(array.data) if is_inline else _out_of_band(array)
            return _array, (array.shape, name, content)
        if dtype.hasobject:
            return reduce_portably(array) or NotImplemented
        if not array.nbytes:
            return ndarray, (array.shape, dtype)
        if not flags.forc and self.is_shared(address := array.ctypes.data):
            span, first = span_of(array, address, array.shape, array.strides, array.itemsize)
            return ndarray, (array.shape, dtype, _out_of_band(span), first, array.strides)
        order: Any = "F" if flags.f_contiguous else "C"
        content = _out_of_band(array.ravel(order).view(np.uint8))
        return ndarray, (array.shape, dtype, content, 0, None, order)

    def _reduce_tensor(self, tensor: Any) -> Any:
        to_host = self.brings_tensors_to_host
        if not is_plain_tensor(tensor):
            is_moved = to_host and tensor.is_cuda
            return tensor.detach().cpu().__reduce_ex__(5) if is_moved else NotImplemented
        # A result's graph stays behind, so `backward` must fail and not train nothing.
        needs_grad = tensor.requires_grad and (tensor.is_leaf or not to_host)
        dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
        facts = dtype, shape, needs_grad, type(tensor).__name__ == "Parameter"
        if (span := shared_span(tensor, self.is_shared)) is not None:
            return view_tensor, (_out_of_band(span), tensor.stride(), *facts)
        # An object with a `device` moves its arguments itself, and may number the GPUs otherwise.
        device = "cpu" if to_host or destination.get() else str(tensor.device)
        return copy_tensor, (_out_of_band(tensor_bytes(tensor)), device, *facts)


def _array(shape: tuple[int, ...], dtype: str, content: Any) -> Array:
    return ndarray(shape, dtype, content)


def _scalar(dtype: str, content: bytes) -> Any:
    return ndarray((), dtype, content)[()]


# A number is much quicker to look up than a name. The first spells "nnb".
copyreg.add_extension(__name__, _array.__name__, 0x6E6E62)
copyreg.add_extension(unfold.__module__, unfold.__name__, 0x6E6E63)
copyreg.add_extension(__name__, _scalar.__name__, 0x6E6E64)


def _reduce_exception(error: BaseException) -> Any:
    """Pickle would call the class with `args`, which most constructors in Python do not take."""
    kind = type(error)
    has_own_way = kind in copyreg.dispatch_table or any(
        isinstance(getattr(kind, name), FunctionType) for name in ("__reduce__", "__reduce_ex__")
    )
    if has_own_way or not isinstance(kind.__init__, FunctionType):
        return NotImplemented
    reduced: Any = error.__reduce__()
    _, arguments, *own = reduced
    state: Any = object.__getstate__(error)
    slots = state[1] if isinstance(state, tuple) else {}  # NumPy's AxisError has nothing else.
    return _rebuild_exception, (kind, arguments), dict(*own) | slots or None


def _rebuild_exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = built_in.__new__(kind, *arguments)
    built_in.__init__(error, *arguments)
    return error
