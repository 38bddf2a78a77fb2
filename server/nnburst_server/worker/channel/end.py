"""The worker's end of a burst channel."""

import ctypes
import socket
import threading
from contextlib import suppress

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
    SLOTS,
)
from nnburst_shared.contract import errors
from nnburst_shared.contract.channel_messages import encode_reply
from nnburst_shared.contract.errors import Error, ErrorStatus, InvalidArgumentError
from nnburst_shared.contract.limits import MESSAGE_BYTES
from nnburst_shared.contract.types import ExecutionResult
from nnburst_shared.system import sockets

from ...control.running_calls import BEGAN_AT, LENGTH_AT, METHOD_AT, pack_inputs
from ..handling.handler import ClientState
from ..handling.request import Request
from .burst import Burst

_unpack_call = mailbox.CALL.unpack_from
_NO_INPUTS = pack_inputs(())

CallFields = tuple[int, int, bool, int, bytes]
"""A call's slot, its mode, whether it is reshaped, its deadline, and its body."""


class Channel(ChannelEnd):
    """Only the thread that holds the channel may take and answer its calls."""

    def __init__(
        self,
        peer: socket.socket,
        descriptor: int,
        version: int,
        number: int,
        burst: Burst,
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
        self.must_be_woken = False
        self.closing = False
        self.closed = threading.Event()
        burst.cancellation.given_up = self._given_up
        burst.cancellation.request_head = self._mailbox[mailbox.REQUEST_HEAD]
        self._record = record
        self._began = record[BEGAN_AT:METHOD_AT].cast("B").cast("d")
        burst.shown_method = record[METHOD_AT:].cast("B")
        record[LENGTH_AT] = record[METHOD_AT] = 0
        record[0] = burst.handler.number
        record[1], record[2] = burst.settings.client, burst.settings.pid
        self._departure = threading.Condition()
        self._successor: tuple[ClientState, int] | None = None
        self._last_sequence: int | None = None
        self._posted_at = self._mailbox[mailbox.POSTED].cast("q")
        self._rung = 0
        self._has_taken_last = False
        self._request_word.mark_asleep(0)
        burst.client.add_burst()

    @property
    def posted(self) -> int:
        """The sequence number of the latest call."""
        return self._request_word.read()

    @property
    def posted_at(self) -> float:
        """When the client says that it posted its latest call, by time.monotonic."""
        return self._posted_at[0] * 1e-9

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

    def take(self) -> CallFields | None:
        """Returns the posted call, if there is one. A malformed call is answered with an error."""
        burst, is_last = self.burst, self.closing
        if native := burst.slots.native:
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
            burst.cancellation.forget()
        try:
            return decode_call(self._mailbox, self.version == mailbox.HAND_OFF)
        except InvalidArgumentError as error:
            self.fail(SLOTS, error)
            return None

    def mark_started(self, request: Request | None, began: float) -> None:
        """Tells the client and the daemon, should the worker die, that this call may be why."""
        self._started[0], self._began[0] = self.burst.sequence, began
        words = request.packed_inputs if request else _NO_INPUTS
        self._record[LENGTH_AT : LENGTH_AT + len(words)] = words

    def mark_version(self, version: int) -> None:
        self._mailbox[mailbox.UPDATED_VERSION].cast("q")[0] = version
        self.burst.version = self.burst.answering_version = version

    def mark_waiting(self) -> None:
        self._started[0] = self._record[LENGTH_AT] = 0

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

    def transfer(self, client: ClientState, version: int) -> None:
        """Any thread may call this. It takes effect when the channel is next taken."""
        with self._departure:
            if not self.closed.is_set():
                self._successor = client, version
            self._departure.notify_all()
        self.burst.unbind_all()

    def await_departure(self, number: int) -> None:
        """Waits until no call of this channel can run on that model any more."""

        def has_departed() -> bool:
            upcoming = self._successor[0] if self._successor else self.burst.client
            numbers = self.burst.handler.number, upcoming.handler.number
            return self.closed.is_set() or number not in numbers

        with self._departure:
            self._departure.wait_for(has_departed)

    def close(self) -> None:
        self._close_socket()
        self.burst.client.remove_burst()
        with self._departure:
            self._successor = None
            self.closed.set()
            self._departure.notify_all()

    def _switch(self) -> None:
        with self._departure:
            assert self._successor
            (client, version), self._successor = self._successor, None
            earlier = self.burst.client
            client.add_burst()
            self.burst.switch(client, version)
            self._record[0] = client.handler.number
            earlier.remove_burst()
            self._departure.notify_all()

    def fail(self, slot: int, exception: Exception) -> None:
        self.burst.handler.counters.errors += 1
        self.burst.cancellation.wait()
        self.reply(slot, errors.from_exception(exception))

    def reply(self, slot: int, outcome: ExecutionResult | Error, is_quiet: bool = False) -> None:
        if isinstance(outcome, Error):
            # A request that only ran out of time is kept, so that its next call is quick.
            has_failed = outcome.status != ErrorStatus.MISSED_DEADLINE_TRANSIENT
        else:
            has_failed = not all(shape.is_sufficient for shape in outcome.output_shapes)
        version = self.burst.answering_version
        # After an earlier version's results, the next reply must be whole, to bring its version.
        if has_failed or version != self.burst.version:
            self.burst.empty_slot(slot)
        kind = mailbox.KEPT if slot in self.burst.slots.requests else mailbox.NOT_KEPT
        self.publish(kind, encode_reply(outcome, version), is_quiet)

    def publish(self, kind: int, body: bytes, is_quiet: bool = False) -> None:
        """After a quiet reply, `must_be_woken` tells whether its caller is asleep."""
        if len(body) > MESSAGE_BYTES:
            error = errors.past_limit("bytes in a reply", len(body), MESSAGE_BYTES)
            kind, body = mailbox.NOT_KEPT, encode_reply(error, 0)
        self._record[LENGTH_AT] = self._record[METHOD_AT] = 0
        if body:
            self._mailbox[REPLY_BODY_AT : REPLY_BODY_AT + len(body)] = body
        sequence, fields = self.burst.sequence, REPLY.pack(kind, len(body), False, is_quiet)
        if is_quiet:
            self.must_be_woken = self._reply_word.publish_quietly(sequence, fields)
        elif self._reply_word.publish(sequence, fields):
            self._ring(sequence)


def decode_call(memory: memoryview, may_reshape: bool) -> CallFields:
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
