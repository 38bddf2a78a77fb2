"""The large GPU tensors of a call and of its reply lie in a *room*: GPU memory of the caller's.

The arguments come first, and stay as they are, so that the call can be made again.
"""

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from ..contract.errors import DeviceUnavailableError
from ..system import gpu_sharing
from ..system.gpu_sharing import CANNOT_SHARE, LEAST_BYTES, GpuMemory, aligned
from . import hosting
from .tensors import is_plain_tensor

at_hand: ContextVar["GpuRoom | None"] = ContextVar("room", default=None)
"""That of the reply which is being pickled or unpickled."""


class GpuRoom:
    """For one call. Pickle it after the call's tensors, since it tells where those end."""

    def __init__(self, memory: GpuMemory, used: int = 0) -> None:
        self.memory, self.used = memory, used

    def put(self, tensor: Any) -> tuple[int, str, Sequence[int]] | None:
        """Returns where it lies. None if it is to go through the host."""
        start, memory = self.used, self.memory
        if not suits_room(tensor) or tensor.device.index != memory.gpu:
            return None
        if start + tensor.nbytes > memory.size:
            return None
        memory.view(start, tensor.dtype, tensor.shape).copy_(tensor.detach())
        memory.await_copies()
        self.used = aligned(start + tensor.nbytes)
        return start, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)


def suits_room(tensor: Any) -> bool:
    if not (is_plain_tensor(tensor) and tensor.is_cuda and tensor.nbytes >= LEAST_BYTES):
        return False
    return not (tensor.requires_grad and tensor.is_leaf) and type(tensor).__name__ == "Tensor"


def open_in_worker(handle: bytes, uuid: bytes) -> GpuMemory:
    if not (placement := hosting.hosted.placement) or not placement.is_gpu:
        raise DeviceUnavailableError(f"{CANNOT_SHARE}: the object is not on a GPU")
    return gpu_sharing.open_memory(handle, uuid, placement.device.index)


def take_argument(memory: GpuMemory, offset: int, dtype: str, shape: Sequence[int]) -> Any:
    tensor = memory.view(offset, getattr(sys.modules["torch"], dtype), shape).clone()
    memory.await_copies()
    return tensor


def take_result(offset: int, dtype: str, shape: Sequence[int]) -> Any:
    room = at_hand.get()
    assert room, "only a caller that has offered one gets such a result"
    return take_argument(room.memory, offset, dtype, shape)
