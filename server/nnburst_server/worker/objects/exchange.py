"""Reads the message of a call from a client's pools, and writes the reply there."""

from collections.abc import Callable, Sequence
from pickle import loads
from typing import Any

import numpy as np

from nnburst_shared.contract.types import Array
from nnburst_shared.objects import messages
from nnburst_shared.objects.messages import (
    BODY_AT,
    CHANGED,
    ENTRY,
    FLEETING,
    IN_MESSAGE,
    NO_BATCH,
    PAGE,
    BatchKey,
)

from ...statistics.counters import Counters
from ..handling.handler import BurstProgress
from .borrowing import BorrowedPool, can_borrow
from .packing import Packed

read_header, _write_header = messages.HEADER.unpack_from, messages.HEADER.pack_into
_WORTH_BORROWING_BYTES = 512 << 10


class Exchange:
    def __init__(
        self, counters: Counters, call: memoryview, reply: memoryview, pools: Sequence[memoryview]
    ) -> None:
        self.call = call
        self.key = NO_BATCH
        """The posted call's, from `read_batch_key` on."""
        self.difference = ""
        """How that call differs from one of the same method that has waited beside it."""
        self.has_shared_arguments = False
        self.has_borrowed = False
        self.answered = -1
        """The number of the call whose reply it has."""
        self.overflow: Array | None = None
        """That reply, if it did not fit."""
        self.burst: Callable[[], BurstProgress | None] = lambda: None
        """A weak reference."""
        self.shown_method: memoryview
        """That burst's. The handler sets both."""
        self._gpu_room: object = None
        """It keeps the caller's GPU memory mapped."""
        self._counters = counters
        self.reply_room = reply
        self._own_pool, *self._pools = (
            BorrowedPool(np.frombuffer(pool, np.uint8)) for pool in (call, *pools)
        )
        self._stand_ins: list[tuple[Array, Array, int]] = []
        """Copies of shared memory, each with its original, and with its entry's place or 0."""

    def has_given_up(self) -> bool:
        return not ((burst := self.burst()) and burst.is_wanted)

    def read_batch_key(self) -> BatchKey:
        self.key = BatchKey._make(messages.BATCH.unpack_from(self.call, messages.HEADER.size))
        return self.key

    def read_call(
        self,
        length: int,
        count: int,
        lends_own: bool = False,
        copies_own: bool = False,
        copies_shared: bool = False,
    ) -> list[Any]:
        """A call that may run again reads copies, since the object may write to its arguments."""
        call, end, self.has_shared_arguments = self.call, BODY_AT + length, False
        buffers = (
            self._take_buffers(end, count, lends_own, copies_own, copies_shared) if count else None
        )
        fields: list[Any] = loads(call[BODY_AT:end], buffers=buffers)
        self._gpu_room = fields[-1] or self._gpu_room
        return fields

    def write_reply(self, number: int, packed: Packed) -> None:
        kind, pickled, buffers, _ = packed
        size = end = BODY_AT + len(pickled)
        if buffers:
            places = list(map(messages.place_in_message, buffers))
            size = messages.message_size(pickled, buffers, places)
        memory, self.overflow = self.reply_room, None
        if size > len(memory):
            self.overflow = np.empty((-(-size // PAGE), PAGE), np.uint8)
            memory = self.overflow.reshape(-1).data
        _write_header(memory, 0, number, end - BODY_AT, len(buffers), kind, 0, 0)
        memory[BODY_AT:end] = pickled
        if buffers:
            messages.write_buffers(memory, end, buffers, places)
            self._counters.bytes_copied += size - end
        if self._stand_ins:
            self._write_back()
        self.answered = number

    def give_back(self) -> None:
        """Called when the call has let go of its arguments and its result."""
        self.has_borrowed, self._stand_ins = False, []
        for pool in self._own_pool, *self._pools:
            pool.give_back()

    def _take_buffers(
        self, end: int, count: int, lends_own: bool, copies_own: bool, copies_shared: bool
    ) -> list[Any]:
        self._stand_ins, buffers = [], []
        for at, (pool, offset, size) in enumerate(messages.read_table(self.call, end, count)):
            if offset + size > len(self._pools[pool].memory if pool >= 0 else self.call):
                raise ValueError("a buffer lies outside its pool")
            if pool in (IN_MESSAGE, FLEETING):
                buffers.append(
                    self._take_own(FLEETING if lends_own else pool, offset, size, copies_own)
                )
            else:
                entry_at = end + at * ENTRY.size
                buffers.append(self._take_shared(pool, offset, size, copies_shared, entry_at))
        return buffers

    def _take_own(self, kind: int, offset: int, size: int, is_copied: bool) -> Any:
        """An argument's buffer, which the object may change and keep."""
        self._counters.bytes_copied += size  # By the client, at least.
        pool, content = self._own_pool, self.call[offset : offset + size]
        if kind == FLEETING:
            return content
        if is_copied or size < _WORTH_BORROWING_BYTES or pool.has_been_kept or not can_borrow():
            messages.copy_bytes((own := np.empty(size, np.uint8)).data, content)
            return own
        self.has_borrowed = True
        return pool.borrow(offset, size)

    def _take_shared(
        self, number: int, offset: int, size: int, is_copied: bool, entry_at: int
    ) -> Array:
        """The buffer of an array from `empty`. The caller sees what the call writes to it."""
        self.has_borrowed = self.has_shared_arguments = True
        pool = self._pools[number] if number >= 0 else self._own_pool
        if number >= 0 and not is_copied and can_borrow():
            self._counters.bytes_imported += size
            return pool.borrow(offset, size)
        self._counters.bytes_copied += size
        original = pool.memory[offset : offset + size]
        self._stand_ins.append((copy := original.copy(), original, entry_at if number < 0 else 0))
        return copy

    def _write_back(self) -> None:
        # All are compared first, since two arguments may overlap.
        changes = [(entry, entry[0] != entry[1]) for entry in self._stand_ins]
        for (copy, original, entry_at), is_changed in changes:
            if is_changed.any():
                np.copyto(original, copy, where=is_changed)
                if entry_at:
                    _, offset, size = ENTRY.unpack_from(self.call, entry_at)
                    ENTRY.pack_into(self.call, entry_at, CHANGED, offset, size)
        self._stand_ins = []
