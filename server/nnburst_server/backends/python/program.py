"""An object as a Program. Each run of a binding answers the message in its input."""

import ctypes
from collections.abc import Hashable, Mapping, Sequence
from pickle import loads
from typing import Any

import numpy as np

from nnburst_shared.contract.types import Array, ExecutionConfig
from nnburst_shared.objects import messages
from nnburst_shared.objects.messages import BODY_AT, CALL, FAILED, PAGE, POOL_NAMES, VALUE
from nnburst_shared.objects.occupancy import RUNNING

from ...native import DECLINED, ENGINE, RAN, NativeCall
from ...tensors import TensorHandle
from .. import Binding, Environment, Program
from . import rows
from .borrowing import BorrowedPool
from .hosted import HostedObject, Outcome, Streams

_read_header, _write_header = messages.HEADER.unpack_from, messages.HEADER.pack_into
_WORTH_BORROWING_BYTES = 512 << 10
# The object may start threads at any time, and they must not inherit a pinned core.
_USES_THREADS = ctypes.c_int64(1)


class ObjectProgram(Program):
    """Each client has one, for its streams. The object is the same in all."""

    batches_at_once = 1
    has_state_for_each_client = joins_own_calls = True

    def __init__(self, hosted: HostedObject, environment: Environment) -> None:
        self.interface = messages.INTERFACE._replace(engine_json=hosted.facts)
        self.hosted = hosted
        self.streams: Streams = {}
        self._environment = environment

    @property
    def is_irreplaceable(self) -> bool:  # type: ignore[override]
        return bool(self.streams)

    def with_own_state(self) -> Program:
        return ObjectProgram(self.hosted, self._environment)

    def drop_state(self) -> None:
        def close_streams() -> None:
            while self.streams:
                self.hosted.close_stream(self.streams.popitem()[1])

        self._environment.run_between_calls(close_streams)

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        pools = [BorrowedPool(inputs[name].array) for name in POOL_NAMES if name in inputs]
        reply = handle.array if (handle := outputs["reply"]) else np.empty(0, np.uint8)
        binding = _ObjectBinding(self, inputs["call"].array, reply.reshape(-1), pools)
        binding.unused_bytes = reply.size + sum(handle.info.nbytes for handle in inputs.values())
        return binding

    def run_together(self, bindings: Sequence[Binding]) -> bool:
        members = [binding for binding in bindings if isinstance(binding, _ObjectBinding)]
        occupancy = self.hosted.occupancy
        if occupancy:
            occupancy.take(RUNNING)
        try:
            return self._answer_together(members)
        finally:
            for member in members:
                member.give_back()
            if occupancy:
                occupancy.drop(RUNNING)

    def _answer_together(self, members: Sequence["_ObjectBinding"]) -> bool:
        hosted, calls = self.hosted, [member.read_call(may_run_again=True) for member in members]
        name, (_, *others), kwargs, _ = calls[0]
        parts = [args[0] for _, args, _, _ in calls]
        whole = name, (rows.join(parts), *others), kwargs, ()
        errors = hosted.counters.errors
        kind, result = hosted.perform(CALL, 0, whole, {})
        hosted.counters.errors = errors  # Each call runs again, and counts its own.
        if kind != VALUE or (results := rows.divide(result, list(map(len, parts)))) is None:
            if kind != messages.RAISED:
                hosted.unbatched.append(members[0].batch_kind)
                hosted.counters.unbatched_reason = f"{name} gave no result for each row"
            return False
        for member, part in zip(members, results, strict=True):
            member.write_reply((VALUE, part), name)
        return True


class _ObjectBinding(Binding):
    unused_bytes: int
    """What the worker counts as imported for each run. This counts the true bytes instead."""

    def __init__(
        self, program: ObjectProgram, call: Array, reply: Array, pools: list[BorrowedPool]
    ) -> None:
        self._hosted, self._streams = program.hosted, program.streams
        self._call, self._reply = call.data, reply.data
        self._pools = pools
        self._own_pool = BorrowedPool(call)
        self._has_borrowed = False
        self._number = 0
        """Of the call that is being answered."""
        self._kind = CALL
        self._answered = -1
        self._was_in_place = False
        self._failure: BaseException | None = None
        self._overflow: Array | None = None
        """The latest reply, if it did not fit."""

    def run(self) -> Sequence[Array] | None:
        # The C loop, or a batch, may have answered this call already.
        if _read_header(self._call)[0] != self._answered:
            self._failure = None
            self._answer()
        overflow, self._overflow, self._answered = self._overflow, None, -1
        if self._failure:
            raise self._failure
        self._was_in_place = overflow is None
        return None if overflow is None else [overflow]

    def native_call(self) -> NativeCall | None:
        if not self._was_in_place:
            return None
        engine = ENGINE(self._answer_in_loop)
        return NativeCall(engine, _USES_THREADS, _USES_THREADS, messages.INTERFACE)

    def batch_key(self) -> tuple[Hashable, int] | None:
        count, self.batch_kind = messages.BATCH.unpack_from(self._call, messages.HEADER.size)
        is_possible = count and self.batch_kind not in self._hosted.unbatched
        return (self.batch_kind, count) if is_possible else None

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
        hosted.counters.bytes_imported -= self.unused_bytes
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
