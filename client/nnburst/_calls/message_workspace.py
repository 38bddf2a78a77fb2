"""A workspace for a shared object. Its tensors hold messages, and grow as those do."""

import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial
from pickle import PickleBuffer, loads
from typing import Any

import numpy as np

from nnburst_shared.calls import retry
from nnburst_shared.calls.layout import GROWABLE, InputTensor, pool_size
from nnburst_shared.contract.errors import (
    DeadObjectError,
    Error,
    GeneralFailureError,
    InvalidArgumentError,
    StateLostError,
)
from nnburst_shared.objects import messages
from nnburst_shared.objects.messages import BODY_AT, INTERFACE, PAGE, POOL_NAMES, Place
from nnburst_shared.objects.pickling import ValuePickler
from nnburst_shared.objects.tensors import is_tensor

from .. import hal
from .placed_call import PlacedCall
from .resilient_object import ResilientObject
from .result_memory import LARGE_BYTES, ResultMemory
from .slabs import locate, locate_by_address
from .workspace import Workspace

NO_BATCH = 0, b""

_read_header, _write_header = messages.HEADER.unpack_from, messages.HEADER.pack_into
_FIRST_BYTES = 4 * PAGE
_MOST_PAGES = (1 << 30) // PAGE
_KEPT_RESULTS = 4


class MessageWorkspace(Workspace):
    def __init__(self, shared: ResilientObject) -> None:
        super().__init__(shared, INTERFACE, {})
        self.number = int.from_bytes(os.urandom(7))
        """Of the latest call. It also names the stream that the call opens."""
        self._shared = shared
        self._pickler = ValuePickler(is_in_worker=False)
        self._results = ResultMemory(_KEPT_RESULTS)
        self._room, self._pages = _FIRST_BYTES, _FIRST_BYTES // PAGE
        self._batch = NO_BATCH
        self.write_buffers: Callable[[], None] | None = None
        """For the call that is under way. It holds the caller's arrays, so clear it afterwards."""

    def write(self, kind: int, call: tuple[Any, ...], batch: tuple[int, bytes]) -> PlacedCall:
        """The workspace must be IDLE."""
        try:
            pickled, buffers = self._pickler.dumps(call)
        except Exception as error:
            raise self._unpicklable(call, error) from None
        size = end = BODY_AT + len(pickled)
        pools: list[hal.Memory] = []
        if buffers:
            places = [_place(buffer, pools) for buffer in buffers]
            size = messages.message_size(pickled, buffers, places)
        if size > self._room:
            self._resize(pool_size(max(size, min(2 * size, 1 << 20))), self._pages)
        key = tuple(map(id, pools)) if pools else ()
        placed = self.pools.calls.get(key) or self._place(key, pools)
        memory = placed.inputs["call"].data
        self.number += 1
        _write_header(memory, 0, self.number, end - BODY_AT, len(buffers), kind)
        if batch is not self._batch:
            messages.BATCH.pack_into(memory, messages.HEADER.size, *batch)
            self._batch = batch
        memory[BODY_AT:end] = pickled
        if buffers:
            self.write_buffers = partial(messages.write_buffers, memory, end, buffers, places)
            self.write_buffers()
        return placed

    def read(self, placed: PlacedCall) -> tuple[int, Any]:
        """The kind and the value of the reply to a call that has run."""
        reply = placed.outputs["reply"]
        memory = reply.data.cast("B")
        _, length, count, kind = _read_header(memory)
        end = BODY_AT + length
        if self.pools.capacities:  # It did not fit. The next one will.
            self._resize(self._room, min(pool_size(reply.size) // PAGE, _MOST_PAGES))
        try:
            if not count:
                return kind, loads(memory[BODY_AT:end])
            table = messages.read_table(memory, end, count)
            buffers = [self._copy(memory[at : at + size]) for _, at, size in table]
            return kind, loads(memory[BODY_AT:end], buffers=buffers)
        except Exception as error:
            raise GeneralFailureError(
                f"this process cannot unpickle a result: {error!r}"
            ) from error

    def resume(self, call: PlacedCall, deadline: int | None, error: retry.Interruption) -> None:
        shared = self._shared
        if shared.is_stateful and isinstance(error, DeadObjectError) and error.was_running:
            shared.note_reported(self._prepared)
            raise StateLostError(
                "the object's worker died during this call; the next call gets a new object"
            ) from None
        super().resume(call, deadline, error)

    def _reconnect(self, call: PlacedCall, deadline: int | None) -> None:
        super()._reconnect(call, deadline)
        if write_buffers := self.write_buffers:  # The object may have changed them in place.
            write_buffers()

    def _place(self, key: tuple[int, ...], pools: Sequence[hal.Memory]) -> PlacedCall:
        self.check_open()
        sizes = {"call": self._room, "pages": self._pages}
        inputs = [InputTensor(name, (size,), size) for name, size in sizes.items()]
        for name, pool in zip(POOL_NAMES, pools, strict=False):
            region = self.pools.lent_region(key, pool, 0, pool.size)
            inputs.append(InputTensor(name, (pool.size,), pool.size, region))
        try:
            self.pools.place(key, placed := PlacedCall(INTERFACE, inputs, ["reply"]))
        except Error:  # One value that is too large for /dev/shm must not fail all others.
            self._resize(_FIRST_BYTES, _FIRST_BYTES // PAGE)
            raise
        return placed

    def _resize(self, room: int, pages: int) -> None:
        self._room, self._pages, self._batch = room, pages, (0, bytes(16))
        self.pools.capacities = {}
        self.pools.calls.clear()
        self.pools.drop(GROWABLE)

    def _copy(self, content: memoryview) -> Any:
        if len(content) < LARGE_BYTES:
            return bytearray(content)
        own = self._results.new_array((len(content),), np.dtype(np.uint8))
        messages.copy_bytes(own.data, content)
        return own

    def _unpicklable(self, call: tuple[Any, ...], error: Exception) -> Error:
        name, args, kwargs, _ = call
        for label, value in itertools.chain(enumerate(args), kwargs.items()):
            try:
                self._pickler.dumps(value)
            except Exception:
                what = f"argument {label!r} of {name}, a {type(value).__name__},"
                return InvalidArgumentError(f"{what} cannot be pickled: {error}")
        return InvalidArgumentError(f"the arguments of {name} cannot be pickled: {error}")


def _place(buffer: PickleBuffer, pools: list[hal.Memory]) -> Place:
    """Adds the buffer's pool to `pools`, if it lies in one."""
    array = memoryview(buffer).obj
    if not isinstance(array, np.ndarray) or array.base is None:
        return None
    found = locate_by_address(array) if is_tensor(array.base) else locate(array)
    if found and found[0] not in pools and len(pools) < len(POOL_NAMES):
        pools.append(found[0])
    return (pools.index(found[0]), found[1]) if found and found[0] in pools else None
