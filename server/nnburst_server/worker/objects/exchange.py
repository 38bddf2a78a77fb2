"""Reads the message of a call from a client's pools, and writes the reply there."""

import ctypes
from collections.abc import Sequence
from pickle import loads
from typing import Any

import numpy as np

from nnburst_shared.contract.types import Array
from nnburst_shared.objects import messages
from nnburst_shared.objects.messages import BODY_AT, CALL, FAILED, PAGE
from nnburst_shared.objects.occupancy import RUNNING

from ...native import DECLINED, ENGINE, RAN, NativeCall
from ..loop.request import NativeRun
from .borrowing import BorrowedPool
from .hosted import HostedObject, Outcome, Streams

_read_header, _write_header = messages.HEADER.unpack_from, messages.HEADER.pack_into
_WORTH_BORROWING_BYTES = 512 << 10
# The object may start threads at any time, and they must not inherit a pinned core.
_USES_THREADS = ctypes.c_int64(1)


class Exchange:
    def __init__(
        self,
        hosted: HostedObject,
        streams: Streams,
        call: memoryview,
        reply: memoryview,
        pools: Sequence[memoryview],
    ) -> None:
        self._hosted, self._streams = hosted, streams
        self._call, self._reply = call, reply
        self._own_pool, *self._pools = (
            BorrowedPool(np.frombuffer(pool, np.uint8)) for pool in (call, *pools)
        )
        self._has_borrowed = False
        self._number = 0
        """Of the call that is being answered."""
        self._kind = CALL
        self._answered = -1
        self._was_in_place = False
        self._failure: BaseException | None = None
        self._overflow: Array | None = None
        """The latest reply, if it did not fit."""

    def answer(self) -> Sequence[Array] | None:
        """Returns the reply if it is not in place."""
        # The C loop, or a batch, may have answered this call already.
        if _read_header(self._call)[0] != self._answered:
            self._failure = None
            self._answer()
        overflow, self._overflow, self._answered = self._overflow, None, -1
        if self._failure:
            raise self._failure
        self._was_in_place = overflow is None
        return None if overflow is None else [overflow]

    def native_run(self) -> NativeRun | None:
        if not self._was_in_place:
            return None
        engine = ENGINE(self._answer_in_loop)
        call = NativeCall(engine, _USES_THREADS, _USES_THREADS, messages.INTERFACE)
        return NativeRun(call, counts_bytes=False)

    def read_batch_key(self) -> tuple[bytes, int]:
        """The posted call's kind of batch, and its rows, which are 0 if it can be in none."""
        rows, kind = messages.BATCH.unpack_from(self._call, messages.HEADER.size)
        return kind, rows

    def read_call(self, may_run_again: bool) -> Any:
        call = self._call
        self._number, length, count, self._kind = _read_header(call)
        end = BODY_AT + length
        if not count:
            return loads(call[BODY_AT:end])
        buffers = [
            self._take(*entry, may_run_again) for entry in messages.read_table(call, end, count)
        ]
        return loads(call[BODY_AT:end], buffers=buffers)

    def write_reply(self, outcome: Outcome, name: object) -> None:
        (kind, value), hosted, memory = outcome, self._hosted, self._reply
        try:
            pickled, buffers = hosted.pickler.dumps(value)
        except BaseException as error:
            source = f"the result of {name}" if isinstance(name, str) else "an item of the stream"
            message = f"{source}, a {type(value).__name__}, cannot be pickled: {error}"
            return self._fail("GeneralFailureError", message)
        size = end = BODY_AT + len(pickled)
        if buffers:
            size = messages.message_size(pickled, buffers, places := [None] * len(buffers))
        self._overflow = self._failure = None
        if size > len(memory):
            self._overflow = np.empty((-(-size // PAGE), PAGE), np.uint8)
            memory = self._overflow.reshape(-1).data
        _write_header(memory, 0, self._number, end - BODY_AT, len(buffers), kind)
        memory[BODY_AT:end] = pickled
        if buffers:
            messages.write_buffers(memory, end, buffers, places)
            hosted.counters.bytes_copied += size - end
        self._answered = self._number
        return None

    def give_back(self) -> None:
        self._has_borrowed = False
        for pool in self._own_pool, *self._pools:
            pool.give_back()

    def _answer_in_loop(self, request: int, executor: int) -> int:
        try:
            self._answer()
        except BaseException as error:  # The loop would take it for a success.
            self._answered, self._failure = self._number, error
            return DECLINED
        return RAN if self._overflow is None else DECLINED

    def _answer(self) -> None:
        if occupancy := self._hosted.occupancy:
            occupancy.take(RUNNING)
        try:
            call = self.read_call(False)
        except BaseException as error:
            self._fail("InvalidArgumentError", f"the worker cannot unpickle an argument: {error!r}")
        else:
            self.write_reply(
                self._hosted.perform(self._kind, self._number, call, self._streams), call[0]
            )
            del call
        finally:
            if occupancy:
                occupancy.drop(RUNNING)
        if self._has_borrowed:
            self.give_back()

    def _fail(self, kind: str, message: str) -> None:
        self._hosted.counters.errors += 1
        self.write_reply((FAILED, (kind, message)), "")

    def _take(self, number: int, offset: int, length: int, may_run_again: bool) -> Array:
        """An argument's buffer, which the object may change and keep."""
        counters, is_in_message = self._hosted.counters, number == messages.IN_MESSAGE
        pool = self._own_pool if is_in_message else self._pools[number]
        is_better_copied = length < _WORTH_BORROWING_BYTES or may_run_again or pool.has_been_kept
        if is_in_message:
            counters.bytes_copied += length  # By the client, at least.
        else:
            counters.bytes_imported += length
        if is_in_message and is_better_copied:
            own = np.empty(length, np.uint8)
            messages.copy_bytes(own.data, self._call[offset : offset + length])
            return own
        self._has_borrowed = True
        return pool.borrow(offset, length)
