"""PyTorch's tensors as plain memory. PyTorch is imported only to rebuild one.

A process that has no PyTorch gets arrays in their place.

Nothing here calls `Tensor.numpy` on a user's tensor, since that tensor could not be resized again.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import numpy as np

from ..contract.elements import dtype_named, is_foreign
from ..contract.types import Array

_ARRAY_DTYPES = {f"torch.{dtype.name}": dtype.str for dtype in map(np.dtype, "?bBhHiIqQefdFD")}
AS_ARRAYS = "numpy"
destination: ContextVar[str] = ContextVar("destination", default="")
"""What the tensors that are unpickled become: AS_ARRAYS, or a device's. "" leaves them as sent."""


class Span:
    """The base of an array that lies in `owner`'s memory."""

    def __init__(self, owner: object, address: int, *shape: int, dtype: str = "|u1") -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": dtype}


class TensorContent(Span):
    """A tensor's elements in order."""


def find_torch() -> Any:
    """None if it is not installed."""
    return sys.modules.get("torch") or _import_torch()


@functools.cache
def _import_torch() -> Any:
    try:
        return import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        return None


def is_tensor(value: object) -> bool:
    # During PyTorch's own import the module is there, and the class is not.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: Any) -> bool:
    """Whether its type, shape and elements are all that there is to it."""
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    is_special = value.is_quantized or value.is_nested or value.is_meta or vars(value)
    is_dense = value.layout == torch.strided and not is_special
    return is_dense and type(value) in (torch.Tensor, torch.nn.Parameter)


def tensor_bytes(tensor: Any) -> Array:
    """Its elements in order, on the host. They are a view where that is possible."""
    if not (plain := _in_order(tensor)).nbytes:
        return np.empty(0, np.uint8)
    return np.asarray(TensorContent(plain, plain.data_ptr(), plain.nbytes))


def write_tensor(tensor: Any, memory: Array) -> None:
    """Fills aligned bytes with a plain tensor's elements in order. From a GPU that is one copy."""
    if tensor.is_cpu:  # PyTorch's threads would go on spinning while a worker reads the bytes.
        memory[:] = tensor_bytes(tensor)
    elif tensor.nbytes:
        find_torch().from_numpy(memory).view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def array_dtype(tensor: Any) -> str | None:
    return _ARRAY_DTYPES.get(str(tensor.dtype)) if tensor.numel() else None


def as_array(tensor: Any) -> Array | None:
    """On the host. None if it is empty, or NumPy lacks its type."""
    if not (dtype := array_dtype(tensor)):
        return None
    plain = _in_order(tensor)
    return np.asarray(TensorContent(plain, plain.data_ptr(), *plain.shape, dtype=dtype))


def holds_numbers(array: Array) -> bool:
    """Whether a tensor could."""
    dtype = array.dtype
    return dtype.char in "?bBhHiIlLqQefdFD" or dtype.name.startswith(("bfloat16", "float8"))


def tensor_of(array: Array) -> Any:
    """A view, if PyTorch can have one."""
    torch, dtype = find_torch(), array.dtype
    if not (array.flags.forc and array.flags.writeable and dtype.isnative):
        array = array.astype(dtype.newbyteorder("="), order="C")
    if not is_foreign(dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))


def is_tensor_content(array: object) -> bool:
    base = getattr(array, "base", None)
    return type(base.base if type(base) is np.ndarray else base) is TensorContent


def _in_order(tensor: Any) -> Any:
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def span_of(
    owner: object, address: int, shape: Sequence[int], strides: Sequence[int], item_size: int
) -> tuple[Array, int]:
    """The bytes from a view's lowest element to its highest, and the first element's offset."""
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    first = -sum(reach for reach in reaches if reach < 0)
    return np.asarray(Span(owner, address - first, sum(map(abs, reaches)) + item_size)), first


def shared_span(tensor: Any, is_shared: Callable[[int], bool]) -> Array | None:
    if not (tensor.is_cpu and tensor.numel() and is_shared(address := tensor.data_ptr())):
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return span_of(tensor, address, tensor.shape, strides, tensor.itemsize)[0]


def copy_tensor(content: Any, device: str, dtype: str, shape: Sequence[int], *kind: bool) -> Any:
    """In memory of PyTorch's own, since no other can be resized."""
    if (device := destination.get() or device) == AS_ARRAYS or not (torch := find_torch()):
        return np.ndarray(shape, dtype_named(dtype), content).copy()
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    tensor_bytes(tensor).data[:] = memoryview(content)
    return _of_kind(tensor if device == "cpu" else tensor.to(device), *kind)


def view_tensor(
    content: Any, strides: Sequence[int], dtype: str, shape: Sequence[int], *kind: bool
) -> Any:
    if not (torch := find_torch()):
        size = (element := dtype_named(dtype)).itemsize
        return np.ndarray(shape, element, content, 0, [stride * size for stride in strides])
    flat = torch.from_numpy(np.frombuffer(content, np.uint8)).view(getattr(torch, dtype))
    return _of_kind(flat.as_strided(shape, strides).detach(), *kind)


def _of_kind(tensor: Any, needs_grad: bool, is_weight: bool) -> Any:
    if is_weight:
        return sys.modules["torch"].nn.Parameter(tensor, needs_grad)
    return tensor.requires_grad_(needs_grad)
