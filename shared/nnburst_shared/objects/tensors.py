"""PyTorch's tensors as plain memory. PyTorch is imported only to rebuild one."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from ..contract.types import Array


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
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = plain.as_strided((plain.numel(),), (1,))
    content: Array = flat.view(sys.modules["torch"].uint8).numpy()
    return content


def rebuild_tensor(
    content: Any, dtype: str, shape: tuple[int, ...], device: str, needs_grad: bool, is_weight: bool
) -> Any:
    torch = import_module("torch")
    if (raw := np.frombuffer(content, np.uint8)).size:
        tensor = torch.from_numpy(raw).view(getattr(torch, dtype)).view(shape).detach()
    else:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    tensor = tensor if device == "cpu" else tensor.to(device)
    return (
        torch.nn.Parameter(tensor, needs_grad) if is_weight else tensor.requires_grad_(needs_grad)
    )
