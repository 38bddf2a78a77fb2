"""Driver buffers in CUDA memory."""

import numpy as np
import torch

from nnburst_shared.contract.errors import GeneralFailureError
from nnburst_shared.contract.types import Array
from nnburst_shared.system import gpu_sharing
from nnburst_shared.system.gpu_sharing import GpuPlace

from ...tensors import TensorHandle, TensorHandleFactory, TensorInfo
from ...tensors.factories import Storage
from .arrays import as_array, as_tensor
from .exported import engine_errors


class CudaFactory(TensorHandleFactory):
    """Its storage is a whole tensor, so offsets are 0. Its copies have ended when they return."""

    id = "torch_cuda"
    target = "cuda"

    def __init__(self, device: torch.device, place: GpuPlace | None = None) -> None:
        """With a `place`, its one storage lies there."""
        self._device, self._place = device, place

    def new_storage(self, info: TensorInfo) -> Storage:
        dtype = as_tensor(np.empty(1, info.dtype)).dtype
        with engine_errors("cannot allocate the buffer"):
            if place := self._place:
                memory = gpu_sharing.open_memory(place.handle, place.uuid, self._device.index)
                return memory.view(place.offset, dtype, info.shape)
            return torch.empty(info.shape, dtype=dtype, device=self._device)

    def wrap(self, array: Array) -> Storage:
        raise GeneralFailureError("CUDA memory cannot be the host's")

    def map(self, storage: Storage, offset: int, info: TensorInfo, blocking: bool) -> Array:
        raise GeneralFailureError("CUDA memory cannot be mapped")

    def write(self, storage: Storage, offset: int, source: Array) -> None:
        storage.copy_(as_tensor(source))
        torch.cuda.current_stream(self._device).synchronize()

    def read(self, storage: Storage, offset: int, target: Array) -> None:
        target[...] = as_array(storage.cpu())


def tensor_of(handle: TensorHandle) -> torch.Tensor:
    return as_tensor(handle.array) if handle.target == "cpu" else handle.location[0]
