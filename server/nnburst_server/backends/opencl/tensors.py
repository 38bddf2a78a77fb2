"""Tensors in OpenCL buffers."""

from typing import cast

import numpy as np
import pyopencl as cl

from nnburst_shared.contract.errors import ResourceExhaustedError
from nnburst_shared.contract.types import Array

from ...tensors import MemorySource, TensorHandleFactory, TensorInfo
from ...tensors.factories import Storage

_READ_WRITE = cl.mem_flags.READ_WRITE
_MAP_FLAGS = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)


class OpenClFactory(TensorHandleFactory):
    id = target = "opencl"

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._context = queue.context
        self._largest = queue.device.max_mem_alloc_size
        self._transfers: list[cl.Event] = []

    def new_storage(self, info: TensorInfo) -> Storage:
        if info.nbytes > self._largest:
            raise ResourceExhaustedError(
                f"a tensor of {info.nbytes} bytes is past the OpenCL device's {self._largest}"
            )
        return cl.Buffer(self._context, _READ_WRITE, max(4, info.nbytes))  # None may be empty.

    def wrap(self, array: Array) -> Storage:
        if not array.size:
            return cl.Buffer(self._context, _READ_WRITE, 4)
        access = _READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
        return cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=array)

    def map(self, storage: Storage, offset: int, info: TensorInfo, blocking: bool) -> Array:
        if not info.size:
            return np.empty(info.shape, info.dtype)
        start = offset * info.dtype.itemsize
        mapping: Array = cl.enqueue_map_buffer(
            self._queue, storage, _MAP_FLAGS, start, info.shape, info.dtype, is_blocking=blocking
        )[0]
        return mapping

    def unmap(self, mapping: Array) -> None:
        if isinstance(mapping.base, cl.MemoryMap):
            mapping.base.release(self._queue)

    def write(self, storage: Storage, offset: int, source: Array) -> None:
        if source.size:
            source, start = np.ascontiguousarray(source), offset * source.itemsize
            self._transfers.append(
                cl.enqueue_copy(self._queue, storage, source, dst_offset=start, is_blocking=False)
            )

    def read(self, storage: Storage, offset: int, target: Array) -> None:
        if target.size:
            start = offset * target.itemsize
            self._transfers.append(
                cl.enqueue_copy(self._queue, target, storage, src_offset=start, is_blocking=False)
            )

    def finish(self) -> None:
        self._queue.finish()
        self._transfers.clear()  # Dropping one that is still under way waits for it.


class OpenClImportFactory(OpenClFactory):
    """For a device that shares memory with the host."""

    id = "opencl_import"
    import_sources = MemorySource.MALLOC
