"""GPU memory that a client owns and a worker maps too, by CUDA IPC. PyTorch must be imported.

It lasts until both have let go of it, so neither's death harms the other. Nobody keeps a tensor in
it: each side copies in and out, and waits for its copies before it tells the other.
"""

import ctypes
import functools
import math
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_void_p
from time import monotonic
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..contract.elements import round_up
from ..contract.errors import DeviceUnavailableError
from .finalizers import Finalizer

ALIGNMENT = 256
LEAST_BYTES = 1 << 20
"""Less is as quick through the host."""
CANNOT_SHARE = "this GPU memory cannot be shared"
# The driver carves smaller ones out of a page, and would share all of that.
_PAGE = 2 << 20
_LAZY_PEER_ACCESS = 1
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 600.0


class GpuPlace(NamedTuple):
    handle: bytes
    uuid: bytes
    offset: int


class Retrying:
    """A failure to map may pass, as when the worker still has freed memory at the same address."""

    def __init__(self) -> None:
        self._pause, self._until = _FIRST_PAUSE_SECONDS, 0.0

    @property
    def may_try(self) -> bool:
        return monotonic() >= self._until

    def note_failure(self) -> None:
        self._until = monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)


class _Handle(ctypes.Structure):
    _fields_ = (("content", ctypes.c_ubyte * 64),)


class GpuMemory:
    def __init__(self, gpu: int, address: int, size: int, handle: bytes, release: str) -> None:
        self.gpu, self.size, self.handle, self.uuid = gpu, size, handle, _uuid_of(gpu)
        layout = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        owner = _Owner(__cuda_array_interface__=layout)
        Finalizer(owner, _release, gpu, release, address)
        with (torch := sys.modules["torch"]).inference_mode(False):  # Later calls write to it.
            self._bytes = torch.as_tensor(owner, device=f"cuda:{gpu}")

    def view(self, offset: int, dtype: Any, shape: Sequence[int]) -> Any:
        """It keeps the memory."""
        if (end := offset + math.prod(shape) * dtype.itemsize) > self.size:
            raise ValueError(f"the tensor ends at {end}, and the GPU memory has {self.size} bytes")
        with sys.modules["torch"].inference_mode(False):
            (tensor := self._bytes[offset:end].view(dtype).view(tuple(shape))).memory = self
        return tensor

    def await_copies(self) -> None:
        sys.modules["torch"].cuda.current_stream(self.gpu).synchronize()


class _Owner(SimpleNamespace):
    """PyTorch holds it for as long as any tensor lies in the memory."""


_opened: weakref.WeakValueDictionary[bytes, GpuMemory] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def create_memory(gpu: int, size: int) -> GpuMemory:
    """It is not PyTorch's, which may be of a kind that cannot be shared."""
    size, address, handle = -(-size // _PAGE) * _PAGE, c_void_p(), _Handle()
    with _current(gpu) as cuda:
        _check(cuda.cuMemAlloc_v2(byref(address), c_size_t(size)))
        if status := cuda.cuIpcGetMemHandle(byref(handle), address):
            cuda.cuMemFree_v2(address)
    _check(status)
    return GpuMemory(gpu, address.value or 0, size, bytes(handle), "cuMemFree_v2")


def open_memory(handle: bytes, uuid: bytes, gpu: int) -> GpuMemory:
    """Another process's. It is mapped once, for as long as anything here uses it."""
    with _opening:
        if memory := _opened.get(handle):
            return memory
        if uuid != _uuid_of(gpu):
            raise DeviceUnavailableError(f"{CANNOT_SHARE}: it is another GPU's")
        address, size, given = c_void_p(), c_size_t(), _Handle.from_buffer_copy(handle)
        with _current(gpu) as cuda:
            _check(cuda.cuIpcOpenMemHandle_v2(byref(address), given, _LAZY_PEER_ACCESS))
            cuda.cuMemGetAddressRange_v2(None, byref(size), address)
        facts = gpu, address.value or 0, size.value, handle
        _opened[handle] = memory = GpuMemory(*facts, "cuIpcCloseMemHandle")
        return memory


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def _release(gpu: int, function: str, address: int) -> None:
    with suppress(DeviceUnavailableError), _current(gpu) as cuda:
        getattr(cuda, function)(c_void_p(address))


@contextmanager
def _current(gpu: int) -> Iterator[Any]:
    cuda = _driver()
    _check(cuda.cuCtxPushCurrent_v2(_context_of(gpu)))
    try:
        yield cuda
    finally:
        cuda.cuCtxPopCurrent_v2(byref(c_void_p()))


@functools.cache
def _context_of(gpu: int) -> c_void_p:
    _check(_driver().cuDevicePrimaryCtxRetain(byref(context := c_void_p()), c_int(gpu)))
    return context


@functools.cache
def _uuid_of(gpu: int) -> bytes:
    _check(_driver().cuDeviceGetUuid_v2(uuid := ctypes.create_string_buffer(16), c_int(gpu)))
    return uuid.raw


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceUnavailableError(f"{CANNOT_SHARE}: it is not NVIDIA's") from None


def _check(status: int) -> None:
    if status:
        raise DeviceUnavailableError(f"{CANNOT_SHARE}: CUDA gave the error {status}")
