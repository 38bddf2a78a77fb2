"""What `device` means for an object: where its arguments go, and as what its results come back."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..contract.errors import DeviceUnavailableError, InvalidArgumentError
from .nesting import replace_dense
from .tensors import AS_ARRAYS, destination, find_torch, holds_numbers, tensor_of

_DEVICE = re.compile(r"cpu|cuda(:\d{1,3})?", re.ASCII)


def checked_device(given: object) -> str:
    """Takes a name or a torch.device. "" stands for None."""
    if given is not None and not _DEVICE.fullmatch(str(given)):
        raise InvalidArgumentError(
            f"an object's device is 'cuda', 'cuda:1' or 'cpu', not {given!r:.80}"
        )
    return "" if given is None else str(given).removesuffix(":0")


def open_device(name: str) -> Any:
    """Returns the torch.device."""
    if not (torch := find_torch()):
        raise DeviceUnavailableError(f"device={name!r} needs PyTorch; install it")
    if name == "cpu":
        return torch.device(name)
    if (number := int(name.partition(":")[2] or 0)) >= (count := torch.cuda.device_count()):
        raise DeviceUnavailableError(
            f"PyTorch {torch.__version__} finds {count} CUDA devices, and so no cuda:{number}; "
            "install NVIDIA's driver and a CUDA build of PyTorch"
        )
    return torch.device("cuda", number)


def move_module(built: object, device: Any) -> None:
    """Any other object has put its modules where it wants them."""
    if isinstance(built, find_torch().nn.Module):
        built.to(device)


def moved_to(device: Any, value: Any) -> Any:
    """With each array of numbers, and each tensor, as a tensor there."""

    def move(dense: Any) -> Any:
        if type(dense) is not np.ndarray:
            return dense.to(device)
        return tensor_of(dense).to(device) if holds_numbers(dense) else dense

    return replace_dense(value, move)


def kind_sent(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The `destination` of a call's results. A GPU goes before the CPU, and that before arrays."""
    arguments = [*args, *kwargs.values()]
    if set(map(type, arguments)) == {np.ndarray} and holds_numbers(arguments[0]):
        return AS_ARRAYS
    kinds = [""]

    def note(dense: Any) -> Any:
        is_array = type(dense) is np.ndarray
        kinds.append(AS_ARRAYS * holds_numbers(dense) if is_array else str(dense.device))
        return dense

    replace_dense(arguments, note)
    return max(kinds, key=lambda kind: (kind.startswith("cuda"), kind == "cpu", kind == AS_ARRAYS))


class receiving:
    """Within it, results come back as that `destination`. A class is quicker than a generator."""

    __slots__ = "_kind", "_token"

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __enter__(self) -> None:
        self._token = destination.set(self._kind)

    def __exit__(self, *_: object) -> None:
        destination.reset(self._token)
