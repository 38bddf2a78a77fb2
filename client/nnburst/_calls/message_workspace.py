"""A workspace for a shared object. Its tensors hold messages, and grow as those do."""

import os
import sys
import threading
from collections.abc import Sequence
from pickle import PickleBuffer, loads
from typing import Any

import numpy as np

from nnburst_shared.calls import retry
from nnburst_shared.calls.layout import GROWABLE, InputTensor, pool_size
from nnburst_shared.contract.errors import (
    DeadObjectError,
    Error,
    GeneralFailureError,
    ResourceExhaustedError,
    StateLostError,
)
from nnburst_shared.objects import messages
from nnburst_shared.objects.gpu_rooms import at_hand
from nnburst_shared.objects.messages import (
    BODY_AT,
    CALL_ON_ROWS,
    CHANGED,
    FLEETING,
    INTERFACE,
    NO_BATCH,
    ONLY_COPIED,
    PAGE,
    POOL_NAMES,
    WITH_REFERENCES,
    WRITTEN_BACK,
    BatchKey,
    Place,
    Reader,
)
from nnburst_shared.objects.nesting import unfold_call
from nnburst_shared.objects.status_page import HAS_CHANGED, StatusPage
from nnburst_shared.objects.tensors import destination

from .. import hal
from .arguments import ArgumentPickler, place_buffers
from .gpu_arguments import RoomKeeper
from .placed_call import PlacedCall
from .resilient_object import ResilientObject
from .result_memory import LARGE_BYTES, ResultMemory
from .workspace import Workspace

Reply = tuple[int, Any]
"""Its kind and value. With references, the value is still a pickle and its buffers."""

_read_header, _write_header = messages.HEADER.unpack_from, messages.HEADER.pack_into
_FIRST_BYTES = 4 * PAGE
_MOST_PAGES = (1 << 30) // PAGE
_KEPT_RESULTS = 4


_process = [0]
"""Random, since threads of different processes have equal numbers."""


def _renumber_process() -> None:
    _process[0] = int.from_bytes(os.urandom(8))


_renumber_process()
os.register_at_fork(after_in_child=_renumber_process)


def current_reader() -> Reader:
    find_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    loop = find_loop and find_loop()
    task = loop and sys.modules["asyncio"].current_task(loop)
    return _process[0] ^ threading.get_ident(), id(task) if task else 0


def unpickling_failure(error: Exception) -> Error:
    return GeneralFailureError(f"this process cannot unpickle a result: {error!r}")


class MessageWorkspace(Workspace):
    def __init__(self, shared: ResilientObject) -> None:
        super().__init__(shared, INTERFACE, {})
        self.number = int.from_bytes(os.urandom(7))
        """Of the latest call."""
        self.lent: tuple[memoryview, int, list[PickleBuffer], list[Place]] | None = None
        """The caller's buffers for the call that is under way. Clear it afterwards."""
        self._shared = shared
        self._page: StatusPage | None = None
        """That of the object that its burst leads to."""
        self._pickler = ArgumentPickler(shared)
        self._rooms = RoomKeeper()
        self._results = ResultMemory(_KEPT_RESULTS)
        self._room, self._pages = _FIRST_BYTES, _FIRST_BYTES // PAGE
        self._batch = NO_BATCH
        self._latest: tuple[BatchKey, list[Any], bytes] = NO_BATCH, [], b""
        """A call on rows: its key, what follows its arguments, and its pickle."""

    def write(self, kind: int, call: list[Any], batch: BatchKey) -> PlacedCall:
        """The workspace must be IDLE."""
        if (kind_sent := destination.get()) or self._pickler.room:
            self._offer_room(call, kind_sent)
        call.append(self._pickler.room)
        try:
            if batch.state == ONLY_COPIED:
                pickled, buffers = self._pickle_rows(call, batch)
            else:
                pickled, buffers = self._pickler.dumps(call)
        except Exception as error:
            if kind == CALL_ON_ROWS:
                unfold_call(call)
            raise self._pickler.refusal(call[1], call[2], call[3], error) from None
        size = end = BODY_AT + len(pickled)
        pools: Sequence[hal.Memory] = ()
        if buffers:
            places, pools = place_buffers(buffers)
            size = messages.message_size(pickled, buffers, places)
        if size > self._room:
            self._resize(pool_size(max(size, min(2 * size, 1 << 20))), self._pages)
        key = tuple(map(id, pools)) if pools else ()
        placed = self.pools.calls.get(key) or self._place(key, pools)
        memory = placed.inputs["call"].data
        self.number += 1
        thread, task = current_reader()
        _write_header(memory, 0, self.number, end - BODY_AT, len(buffers), kind, thread, task)
        if batch is not self._batch:
            messages.BATCH.pack_into(memory, messages.HEADER.size, *batch)
            self._batch = batch
        memory[BODY_AT:end] = pickled
        if buffers:
            self.lent = memory, end, buffers, places
            messages.write_buffers(*self.lent)
        return placed

    def read(self, placed: PlacedCall) -> Reply:
        """For a call that has run."""
        reply = placed.outputs["reply"]
        memory = reply.data.cast("B")
        _, length, count, kind, _, _ = _read_header(memory)
        end = BODY_AT + length
        if self.lent and (WRITTEN_BACK, 0) in self.lent[3]:
            _fetch_changes(*self.lent[:3])
        if self.pools.capacities:  # It did not fit. The next one will.
            self._resize(self._room, min(pool_size(reply.size) // PAGE, _MOST_PAGES))
        is_read_now = kind < WITH_REFERENCES
        try:
            if count and destination.get().startswith("cuda"):
                self._rooms.result_bytes = max(self._rooms.result_bytes, _size(memory, end, count))
            if self._pickler.room:
                at_hand.set(self._pickler.room)
            if is_read_now and not count:
                return kind, loads(memory[BODY_AT:end])
            buffers = [
                self._copy(memory[at : at + size], is_read_now and place == FLEETING)
                for place, at, size in messages.read_table(memory, end, count)
            ]
            if is_read_now:
                return kind, loads(memory[BODY_AT:end], buffers=buffers)
            return kind, (bytes(memory[BODY_AT:end]), buffers, destination.get())
        except Exception as error:
            raise unpickling_failure(error) from error
        finally:
            if self._pickler.room:
                at_hand.set(None)

    def connect(self, is_after_crash: bool = False) -> hal.Burst | None:
        try:
            return super().connect(is_after_crash)
        finally:
            self._page = self._shared.page

    def close(self, reason: str = "the call is closed") -> None:
        super().close(reason)
        self._rooms.close()
        self._pickler.room = None

    def resume(self, call: PlacedCall, deadline: int | None, error: retry.Interruption) -> None:
        try:
            self._check_repeatable(error)
            super().resume(call, deadline, error)
        except (
            ResourceExhaustedError
        ):  # One result too large for /dev/shm must not fail all others.
            self._resize(self._room, _FIRST_BYTES // PAGE)
            raise

    def _pickle_rows(self, call: list[Any], key: BatchKey) -> tuple[bytes, list[PickleBuffer]]:
        """The leaves lie beside the pickle, so that the worker can tell a repeated call at once."""
        leaves, (earlier, rest, pickled) = call[2][2], self._latest
        if key is earlier and call[4:] == rest:
            return pickled, list(map(PickleBuffer, leaves))
        try:
            self._pickler.apart = leaves
            pickled, buffers = self._pickler.dumps(call)
        finally:
            self._pickler.apart = ()
        if [id(memoryview(buffer).obj) for buffer in buffers] == list(map(id, leaves)):
            self._latest = key, call[4:], pickled
        return pickled, buffers

    def _offer_room(self, call: list[Any], kind_sent: str) -> None:
        self._pickler.room, (kind, _, gpu) = None, kind_sent.partition(":")
        if kind == "cuda" and self._shared.gpu_sharing.may_try:
            self._pickler.room = self._rooms.room_for(call[2:4], int(gpu))

    def _check_repeatable(self, error: retry.Interruption) -> None:
        """A call that is not pure has marked the page before it began."""
        was_running = isinstance(error, DeadObjectError) and error.was_running
        if was_running and (page := self._page) and page.words[HAS_CHANGED]:
            self._shared.note_reported(page.name)
            raise StateLostError(
                f"{error} during this call; the next call gets a new object"
            ) from None

    def _reconnect(self, call: PlacedCall, deadline: int | None) -> None:
        super()._reconnect(call, deadline)
        if lent := self.lent:  # The object may have changed them in place.
            messages.write_buffers(*lent)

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
        self._room, self._pages, self._batch = room, pages, BatchKey()
        self.pools.capacities = {}
        self.pools.calls.clear()
        self.pools.drop(GROWABLE)

    def _copy(self, content: memoryview, is_copied_anyway: bool) -> Any:
        if is_copied_anyway:
            return content
        if len(content) < LARGE_BYTES:
            return bytearray(content)
        own = self._results.new_array((len(content),), np.dtype(np.uint8))
        messages.copy_bytes(own.data, content)
        return own


def _size(memory: memoryview, at: int, count: int) -> int:
    return sum(size for _, _, size in messages.read_table(memory, at, count))


def _fetch_changes(memory: memoryview, at: int, buffers: Sequence[PickleBuffer]) -> None:
    table = messages.read_table(memory, at, len(buffers))
    for buffer, (place, offset, size) in zip(buffers, table, strict=True):
        if place == CHANGED:
            buffer.raw()[:] = memory[offset : offset + size]
