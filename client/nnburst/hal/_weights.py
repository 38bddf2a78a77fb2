"""Puts the weights of an update where the driver can read them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnburst_shared.contract import wire
from nnburst_shared.contract.elements import dtype_named
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Array
from nnburst_shared.objects.tensors import is_tensor, tensor_bytes
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.ownership import SHM_DIRECTORY
from nnburst_shared.system.raw_tensors import is_plain_memory, onnx_type, stored_bytes, write_at

from ._memory import Memory


@contextmanager
def shared_weights(weights: Mapping[str, Any]) -> Iterator[pb.UpdateRequest]:
    """The shared memory that the request names lasts for the block."""
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise InvalidArgumentError("the weights are a dict from their names to arrays")
    arrays = {name: _as_array(name, value) for name, value in weights.items()}
    size = sum(stored_bytes(array.dtype, array.shape) for array in arrays.values())
    with Memory(max(1, size)) as memory:
        request = pb.UpdateRequest(data=pb.Memory(name=memory.name, size=memory.size))
        # As a file, since writing to a new mapping costs a fault for each page.
        with open(f"{SHM_DIRECTORY}/{memory.name}", "r+b") as file:
            for name, array in arrays.items():
                request.weights.add(
                    name=wire.encode_text(name),
                    element_type=pb.ElementType.ValueType(onnx_type(array.dtype)),
                    extents=array.shape,
                    offset=file.tell(),
                )
                file.write(_stored(array).data)
        yield request


def _as_array(name: str, value: Any) -> Array:
    try:
        if is_tensor(value):
            dtype = dtype_named(str(value.dtype).removeprefix("torch."))
            return tensor_bytes(value).view(dtype).reshape(value.shape)
        array = np.asarray(value)
        if array.dtype.kind in "OSU":
            raise TypeError(f"it holds {array.dtype}")
        onnx_type(array.dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"the weight {name!r} is no array of numbers: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _stored(array: Array) -> Array:
    if is_plain_memory(array.dtype):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    packed = np.empty(stored_bytes(array.dtype, array.shape), np.uint8)
    write_at(packed.ctypes.data, array)
    return packed
