"""Views between NumPy and PyTorch, which has no bridge for bfloat16 and float8."""

from typing import Any

import numpy as np
import torch

from nnburst_shared.contract.elements import dtype_named, is_foreign
from nnburst_shared.contract.types import Array


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return dtype_named(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def as_tensor(array: Array) -> torch.Tensor:
    if not is_foreign(array.dtype):
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(torch_dtype(array.dtype))


def as_array(tensor: torch.Tensor) -> Array:
    array: Array
    if tensor.is_complex():
        array = tensor.numpy(force=True)
        return array
    bits = tensor.resolve_neg().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    array = bits.numpy().view(numpy_dtype(tensor.dtype))
    return array
