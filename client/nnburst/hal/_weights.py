"""Puts the weights of an update where the driver can read them."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nnburst_shared.contract import wire
from nnburst_shared.contract.elements import dtype_named, round_up
from nnburst_shared.contract.errors import InvalidArgumentError, ResourceExhaustedError, os_errors
from nnburst_shared.contract.types import Array
from nnburst_shared.objects.tensors import is_plain_tensor, is_tensor, tensor_bytes, write_tensor
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import ownership
from nnburst_shared.system.lockfile import remove
from nnburst_shared.system.ownership import SHM_DIRECTORY
from nnburst_shared.system.raw_tensors import is_plain_memory, onnx_type, stored_bytes, write_at

# A large weight goes in a file of its own, which the driver can keep without copying it.
_LEAST_BYTES_FOR_A_FILE, _MOST_FILES = 1 << 20, 128


class _OnDevice(NamedTuple):
    """A tensor that stays where it is until its bytes have a place to go."""

    tensor: Any
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    nbytes: int


_Weight = Array | _OnDevice


def checked_weights(weights: Mapping[str, Any]) -> dict[str, _Weight]:
    return {name: _checked(name, value) for name, value in weights.items()}


class PackedWeights:
    """For a file that the driver takes over."""

    def __init__(self, arrays: Mapping[str, _Weight]) -> None:
        self.request, self.size = pb.UpdateRequest(), 0
        self._contents = []
        for name, array in arrays.items():
            _describe(self.request, name, array).offset = start = round_up(self.size)
            end = start + stored_bytes(array.dtype, array.shape)
            self._contents.append((slice(start, end), array))
            self.size = end + 1  # A file is never empty.

    def write(self, memory: Array) -> None:
        for place, array in self._contents:
            if isinstance(array, _OnDevice):
                write_tensor(array.tensor, memory[place])
            else:
                memory[place] = _stored(array)


@contextmanager
def shared_weights(
    arrays: Mapping[str, _Weight], may_use_files: bool
) -> Iterator[pb.UpdateRequest]:
    """The shared memory and the files that the request names last for the block."""
    sizes = sorted((array.nbytes for array in arrays.values()), reverse=True)
    least = max([_LEAST_BYTES_FOR_A_FILE, *(size + 1 for size in sizes[_MOST_FILES:][:1])])
    request, claim = pb.UpdateRequest(), ownership.claim()
    with ExitStack() as cleanup:
        cleanup.callback(remove, path := f"{claim.path}-{os.urandom(8).hex()}")
        # It is written as a file, since reserving and mapping its pages would take twice as long.
        with (
            os_errors(f"cannot put the weights in {SHM_DIRECTORY}", ResourceExhaustedError),
            open(path, "xb", opener=partial(os.open, mode=0o600)) as pool,
        ):
            for name, array in arrays.items():
                weight, content = _describe(request, name, array), _stored(array)
                if may_use_files and array.nbytes >= least and (file := _in_a_file(content)):
                    weight.descriptor = cleanup.enter_context(file).fileno()
                else:
                    weight.offset = pool.tell()
                    pool.write(content.data)
            pool.write(b"\0")  # A pool is never empty.
            request.data.name, request.data.size = os.path.basename(path), pool.tell()
        yield request


def _describe(request: pb.UpdateRequest, name: str, array: _Weight) -> pb.UpdateRequest.Weight:
    kind = pb.ElementType.ValueType(onnx_type(array.dtype))
    return request.weights.add(name=wire.encode_text(name), element_type=kind, extents=array.shape)


def _in_a_file(content: Array) -> BinaryIO | None:
    """None if the folder for temporary files cannot take it. The file has no name yet."""
    with suppress(OSError), ExitStack() as on_failure:
        descriptor = os.open(tempfile.gettempdir(), os.O_TMPFILE | os.O_WRONLY, 0o600)
        (file := on_failure.enter_context(open(descriptor, "wb"))).write(content.data)
        file.flush()
        on_failure.pop_all()
        return file
    return None


def _checked(name: str, value: Any) -> _Weight:
    try:
        if is_tensor(value):
            dtype = dtype_named(str(value.dtype).removeprefix("torch."))
            if not value.is_cpu and is_plain_tensor(value) and is_plain_memory(dtype):
                return _OnDevice(value, dtype, tuple(value.shape), value.nbytes)
            return tensor_bytes(value).view(dtype).reshape(value.shape)
        array = np.asarray(value)
        if array.dtype.kind in "OSU":
            raise TypeError(f"it holds {array.dtype}")
        onnx_type(array.dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"the weight {name!r} is no array of numbers: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _stored(array: _Weight) -> Array:
    if isinstance(array, _OnDevice):
        return tensor_bytes(array.tensor)
    if is_plain_memory(array.dtype):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    packed = np.empty(stored_bytes(array.dtype, array.shape), np.uint8)
    write_at(packed.ctypes.data, array)
    return packed
