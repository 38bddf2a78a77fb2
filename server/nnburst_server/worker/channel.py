"""The worker's end of a burst channel."""

import ctypes
import socket
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from nnburst_shared.channel import mailbox
from nnburst_shared.channel.end import ChannelEnd
from nnburst_shared.channel.mailbox import (
    CALL_AT,
    CHECK,
    REPLY,
    REPLY_BODY_AT,
    REQUEST_BODY_AT,
    RESHAPED,
    RUN,
    RUN_ALONE,
    SLOTS,
)
from nnburst_shared.contract import errors, wire
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.limits import MESSAGE_BYTES
from nnburst_shared.contract.types import Array, ExecutionResult
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import sockets

from ..latencies import bucket_of
from ..running_calls import LENGTH_AT, pack_inputs
from .burst import WorkerBurst
from .model import WorkerModel
from .request import BoundRequest

_unpack_call = mailbox.CALL.unpack_from
_NO_INPUTS = pack_inputs(())
_MISSED_DEADLINE = pb.MISSED_DEADLINE_TRANSIENT


@dataclass(slots=True, eq=False)
class Call:
    """A private copy of a posted call."""

    channel: "Channel"
    slot: int
    mode: int
    is_reshaped: bool
    deadline: int
    body: bytes
    request: BoundRequest | None = None
    batch_kind: Hashable = None
    """Calls of one kind can share a batch. None if it cannot be in one."""
    rows: int = 0

    @property
    def suits_loop(self) -> bool:
        """Whether the C loop could have run it in a batch."""
        native, batcher = self.channel.burst.native, self.channel.burst.model.native_batcher
        if batcher and batcher.declined_rows:
            return False
        return bool(native and not native.is_python_only and self.request and self.request.in_loop)


class Channel(ChannelEnd):
    """Only the thread that holds the channel may take, bind and answer its calls."""

    def __init__(
        self,
        peer: socket.socket,
        descriptor: int,
        version: int,
        number: int,
        burst: WorkerBurst,
        record: memoryview,
    ) -> None:
        super().__init__(peer, descriptor, version)
        self.number = number
        self.burst = burst
        self.descriptor = peer.fileno()
        self.mailbox_address = ctypes.addressof(ctypes.c_char.from_buffer(self._mailbox))
        self.record_address = ctypes.addressof(ctypes.c_char.from_buffer(record))
        self.has_rivals = False
        """Whether its client has a channel of higher priority."""
        self.to_wake: list[Channel] | None = None
        """While a batch is answered, the list of those whose callers it will wake together."""
        self.closing = False
        self.closed = threading.Event()
        burst.given_up = self._given_up
        self._record = record
        record[0], record[1], record[2] = (
            burst.model.number,
            burst.settings.client,
            burst.settings.pid,
        )
        self._departure = threading.Condition()
        self._successor: tuple[WorkerModel, int] | None = None
        self._last_sequence: int | None = None
        self._posted_at = self._mailbox[mailbox.POSTED].cast("q")
        self._rung = 0
        self._has_taken_last = False
        self._request_word.mark_asleep(0)
        burst.model.registry.acquire_memory()

    @property
    def posted(self) -> int:
        """The sequence number of the latest call."""
        return self._request_word.read()

    @property
    def hand_off_core(self) -> int | None:
        """The core on which the client wants its latest call to run."""
        hands_off, core = (
            self._mailbox[at].cast("I")[0] for at in (mailbox.HANDS_OFF, mailbox.CLIENT_CPU)
        )
        return core % 2**31 if hands_off else None

    def read_doorbell(self) -> bool:
        """Reads one byte from the socket. Returns False if the socket has ended."""
        doorbell, posted = sockets.receive(self._socket, 1), self.posted
        # Without atomics, only a call's own byte says that all of the call is visible.
        if doorbell in (b"", mailbox.DOORBELLS[posted & 0xFF]):
            self._rung = posted
        return doorbell != b""

    def has_call(self) -> bool:
        posted = self._request_word.read()
        return posted != self._reply_word.read() and (self._polling or posted == self._rung)

    def take(self) -> Call | None:
        """Returns the posted call, if there is one. A malformed call is answered with an error."""
        burst, is_last = self.burst, self.closing
        if native := burst.native:
            native.withdrawn = None
        # Read first: a call that is posted after `dismiss` or `transfer` must meet its effect.
        has_call, posted = self.has_call(), self._request_word.read()
        if self._successor:
            self._switch()
        if self._has_taken_last or not has_call or self._last_sequence not in (None, posted):
            return None
        self._has_taken_last = is_last
        burst.sequence = posted
        if not burst.sequence:
            burst.forget_cancellations()
        try:
            return Call(self, *decode_call(self._mailbox, self.version == mailbox.HAND_OFF))
        except InvalidArgumentError as error:
            self._fail(SLOTS, error)
            return None

    def bind(self, call: Call) -> bool:
        """Finds the call's request. Returns False if it has answered the call instead."""
        burst = self.burst
        self.mark_started(None)
        if burst.model.stream:
            burst.settle_step(call.mode)
        try:
            if call.body and not call.is_reshaped:
                call.request = burst.bind(call.slot, call.body, call.deadline)
            elif bound := burst.slots.get(call.slot):
                call.request = burst.reshape(bound, call.body) if call.is_reshaped else bound
            else:
                burst.check_wanted(call.deadline)  # A cancellation may have emptied the slot.
                self._publish(mailbox.UNBOUND, b"")
        except Exception as exception:
            self._fail(call.slot, exception)
        return call.request is not None

    def mark_started(self, request: BoundRequest | None) -> None:
        """Tells the client and the daemon, should the worker die, that this call may be why."""
        self._started[0] = self.burst.sequence
        words = request.packed_inputs if request else _NO_INPUTS
        self._record[LENGTH_AT : LENGTH_AT + len(words)] = words

    def mark_waiting(self) -> None:
        self._started[0] = self._record[LENGTH_AT] = 0

    def answer(self, call: Call, began: float, arrays: Sequence[Array] | None = None) -> None:
        """Executes a call that was started at the time `began`, and replies."""
        if not (call.request or self.bind(call)):
            return
        burst, bound, posted_at = self.burst, call.request, self._posted_at[0] * 1e-9
        assert bound
        self.mark_started(bound)
        result = None
        try:
            result = burst.execute(bound, call.deadline, call.mode, arrays)
        except Exception as exception:
            bound.note_reply(None)
            self._fail(call.slot, exception)
        else:
            self._reply_with(call, bound, result)
        # After the reply, so that the client does not wait for this.
        counters = burst.model.counters
        busy = monotonic() - began
        counters.compute_seconds += busy
        counters.called_at = began + busy  # The monitor may never see a short-lived channel.
        counters.queue_seconds += (waited := began - posted_at if 0 < posted_at < began else 0.0)
        if result and call.mode in (RUN, RUN_ALONE):
            counters.queue_latencies[bucket_of(waited)] += 1
            counters.compute_latencies[bucket_of(busy)] += 1
        if result and call.mode == RUN and burst.native:
            burst.offer_to_loop(call.slot, bound, result, call.is_reshaped)

    def ring(self) -> None:
        self._ring(self.burst.sequence)

    def abandon(self) -> None:
        self.burst.abandon(self.posted)

    def finish(self) -> None:
        """Has an executor answer the posted call, if there is one, and then close the channel."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def dismiss(self, last_sequence: int) -> None:
        """`finish`, but no call after this one starts. Its client then tries it elsewhere."""
        self._last_sequence = last_sequence
        self.burst.leave_to_python()
        self.finish()

    def transfer(self, model: WorkerModel, version: int) -> None:
        """Any thread may call this. It takes effect when the channel is next taken."""
        with self._departure:
            if not self.closed.is_set():
                self._successor = model, version
            self._departure.notify_all()
        self.burst.unbind_all()

    def await_departure(self, number: int) -> None:
        """Waits until no call of this channel can run on that model any more."""

        def has_departed() -> bool:
            upcoming = self._successor[0] if self._successor else self.burst.model
            return self.closed.is_set() or number not in (self.burst.model.number, upcoming.number)

        with self._departure:
            self._departure.wait_for(has_departed)

    def close(self) -> None:
        self._close_socket()
        self.burst.model.registry.release_memory()
        with self._departure:
            self._successor = None
            self.closed.set()
            self._departure.notify_all()

    def _switch(self) -> None:
        with self._departure:
            assert self._successor
            (model, version), self._successor = self._successor, None
            earlier = self.burst.model
            model.registry.acquire_memory()
            self.burst.switch(model, version)
            self._record[0] = model.number
            earlier.registry.release_memory()
            self._departure.notify_all()

    def _reply_with(self, call: Call, bound: BoundRequest, result: ExecutionResult) -> None:
        if not call.is_reshaped:
            if bound.note_reply(result):
                return self._publish(mailbox.REPEATED, b"")
        elif shapes := bound.packed_output_shapes(result):
            return self._publish(mailbox.SHAPES, shapes)
        return self._reply(call.slot, wire.encode_result(result))

    def _fail(self, slot: int, exception: Exception) -> None:
        self.burst.model.counters.errors += 1
        self.burst.wait_for_cancellation()
        self._reply(slot, wire.encode_failure(errors.from_exception(exception)))

    def _reply(self, slot: int, reply: pb.ExecutionReply) -> None:
        # A request that only ran out of time is kept, so that its next call is quick.
        status, reply.version = reply.status.code, self.burst.answering_version
        has_failed = status != pb.NONE or not reply.output_sufficient_size
        # After an earlier version's results, the next reply must be whole, to bring its version.
        if (has_failed and status != _MISSED_DEADLINE) or reply.version != self.burst.version:
            self.burst.empty_slot(slot)
        kind = mailbox.KEPT if slot in self.burst.slots else mailbox.NOT_KEPT
        self._publish(kind, reply.SerializeToString())

    def _publish(self, kind: int, body: bytes) -> None:
        if len(body) > MESSAGE_BYTES:
            error = errors.past_limit("bytes in a reply", len(body), MESSAGE_BYTES)
            return self._publish(mailbox.NOT_KEPT, wire.encode_failure(error).SerializeToString())
        self._record[LENGTH_AT] = 0
        if body:
            self._mailbox[REPLY_BODY_AT : REPLY_BODY_AT + len(body)] = body
        sequence = self.burst.sequence
        fields = REPLY.pack(kind, len(body), False, self.to_wake is not None)
        if self.to_wake is None:
            if self._reply_word.publish(sequence, fields):
                self._ring(sequence)
        elif self._reply_word.publish_quietly(sequence, fields):
            self.to_wake.append(self)
        return None


def decode_call(memory: memoryview, may_reshape: bool) -> tuple[int, int, bool, int, bytes]:
    """Returns the fields of a `Call`, from its slot to its body."""
    slot, mode, length, deadline = _unpack_call(memory, CALL_AT)
    if is_reshaped := may_reshape and mode == RUN + RESHAPED:
        mode = RUN
    if slot >= SLOTS or mode > CHECK or length > MESSAGE_BYTES or deadline < -1:
        raise InvalidArgumentError(
            f"the mailbox holds no valid call: slot {slot}, mode {mode}, length {length}, "
            f"deadline {deadline}"
        )
    body = bytes(memory[REQUEST_BODY_AT : REQUEST_BODY_AT + length]) if length else b""
    return slot, mode, is_reshaped, deadline, body
