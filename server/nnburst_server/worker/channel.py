"""The worker's end of a burst channel."""

import math
import os
import socket
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Self

from nnburst_shared.channel import mailbox, polling
from nnburst_shared.channel.end import ChannelEnd
from nnburst_shared.channel.mailbox import (
    CALL_AT,
    CHECK,
    REPEATED,
    REPLY,
    REQUEST_BODY_AT,
    RUN_ALONE,
    SLOTS,
)
from nnburst_shared.channel.polling import CAUGHT
from nnburst_shared.contract import errors, limits, wire
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.limits import MESSAGE_BYTES
from nnburst_shared.contract.types import Array, ExecutionPreference
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import memfd, sockets

from .burst import WorkerBurst
from .request import BoundRequest
from .scheduling.exclusive_run_gate import GateHandle

_POLL_NS = {
    ExecutionPreference.LOW_POWER: 0,
    # Long enough for a client that was asleep to wake and call again.
    ExecutionPreference.FAST_SINGLE_ANSWER: 100_000,
    ExecutionPreference.SUSTAINED_SPEED: 5_000_000,
}
_EAGER_POLL_NS = 100_000
# A client that stops between posting and ringing must not keep an executor spinning.
_MOST_DEFERRALS = 1000
_unpack_call = mailbox.CALL.unpack_from
_MISSED_DEADLINE = pb.MISSED_DEADLINE_TRANSIENT
_REPEATED = REPLY.pack(REPEATED, 0)


class Channel(ChannelEnd):
    def __init__(
        self, peer: socket.socket, descriptor: int, polls: bool, burst: WorkerBurst
    ) -> None:
        super().__init__(peer, descriptor, polls)
        self.burst = burst
        self.descriptor = peer.fileno()
        burst.given_up = self._given_up
        self._backoff = polling.PollingBackoff(_POLL_NS[burst.settings.preference])
        self._posted = self._mailbox[mailbox.POSTED].cast("q")
        self._deferrals = 0
        self._answered_at = 0.0
        self.pause_seconds = math.inf
        """The time from the last answer but one to the latest call."""
        self.least_seconds = math.inf
        """What its recent calls took when nothing got in their way."""
        self.higher_priority: list[weakref.ref[Channel]] = []
        """The same client's channels of higher priority."""
        self.closing = False
        self.closed = threading.Event()
        self.has_call_or_sleeps()

    @classmethod
    def accept(cls, peer: socket.socket, peer_polls: bool, burst: WorkerBurst) -> Self:
        polls = peer_polls and polling.is_available() and _POLL_NS[burst.settings.preference] > 0
        descriptor = memfd.create("nnburst-mailbox")
        try:
            memfd.fix_size(descriptor, mailbox.SIZE)
            channel = cls(peer, descriptor, polls, burst)
            socket.send_fds(peer, [bytes((polls,))], [descriptor])
        finally:
            os.close(descriptor)
        burst.model.registry.acquire_memory()
        return channel

    def answer_doorbell(self) -> bool:
        """Reads the socket, and says whether a call is waiting."""
        doorbell = sockets.receive(self._socket, 1)
        posted = self._request_word.read()
        if doorbell == b"":
            self.closing = True
        elif (
            not (self._polling or self._deferrals) and doorbell != mailbox.DOORBELLS[posted & 0xFF]
        ):
            return False
        return posted != self._reply_word.read()

    def gives_way(self) -> bool:
        """Whether its call should wait for one of higher priority that has been posted."""
        waiting = (better.is_waiting() for link in self.higher_priority if (better := link()))
        should_wait = self._deferrals < _MOST_DEFERRALS and any(waiting)
        self._deferrals = self._deferrals + 1 if should_wait else 0
        return should_wait

    def is_waiting(self) -> bool:
        return not self.closing and self._request_word.read() != self.burst.sequence

    def has_call(self) -> bool:
        """Whether another call has come, as far as the mailbox alone can tell."""
        return self._polling and self._request_word.read() != self.burst.sequence

    def has_call_or_sleeps(self) -> int:
        """Whether another call has come. If not, the next will ring."""
        return self._request_word.wait(self.burst.sequence, 0)

    def await_call(self) -> int:
        """Polls for a moment, then does what `has_call_or_sleeps` does."""
        backoff = self._backoff
        outcome = self._request_word.wait(self.burst.sequence, backoff.window_ns)
        if outcome != CAUGHT or backoff.misses:
            backoff.record(outcome)
        return outcome

    def await_call_until(self, end: float) -> bool:
        """Polls until `end`, for a client that will call again as soon as it gets a core."""
        while not self._request_word.wait(self.burst.sequence, _EAGER_POLL_NS):
            if monotonic() > end:
                return False
        return True

    def take(self, handle: GateHandle | None) -> tuple[int, BoundRequest, int, int] | None:
        """Returns the posted call's slot, request, deadline and mode, or answers it with an error.

        With a `handle`, it first waits at the gate until the call may start.
        """
        burst = self.burst
        burst.sequence = sequence = self._request_word.read()
        if not sequence:
            burst.forget_cancellations()
        try:
            slot, mode, deadline, invocation = decode_call(self._mailbox)
            if handle:
                handle.running_since = monotonic()  # `begin` is needed only if a call runs alone.
                if handle.gate.owner or mode == RUN_ALONE:
                    handle.begin(mode)
            self._started[0] = sequence
            if invocation:
                return slot, burst.bind(slot, invocation, deadline), deadline, mode
            if bound := burst.slots.get(slot):
                return slot, bound, deadline, mode
            self._publish(REPLY.pack(mailbox.UNBOUND, 0))
        except Exception as exception:
            burst.model.counters.errors += 1
            self._send(wire.encode_failure(errors.from_exception(exception)), kept=False)
        return None

    def mark_started(self, has_started: bool) -> None:
        """Tells the client, should the worker die, whether this call may be the cause."""
        self._started[0] = self.burst.sequence if has_started else 0

    def answer(
        self,
        slot: int,
        bound: BoundRequest,
        deadline: int,
        mode: int,
        began: float,
        arrays: Sequence[Array] | None = None,
    ) -> None:
        """Executes the call that was taken at the time `began`, and replies."""
        burst, posted, must_ring = self.burst, self._posted[0], False
        try:
            result = burst.execute(bound, deadline, mode, arrays)
        except Exception as exception:
            burst.model.counters.errors += 1
            bound.last_result = None
            self._reply(slot, wire.encode_failure(errors.from_exception(exception)))
        else:
            if result is not bound.last_result and result != bound.last_result:
                bound.last_result = result
                self._reply(slot, wire.encode_result(result))
            else:
                must_ring = self._reply_word.publish(burst.sequence, _REPEATED)
        # After the reply, so that the client does not wait for this.
        counters, busy = burst.model.counters, monotonic() - began
        if must_ring:
            self._ring(burst.sequence)
        counters.compute_seconds += busy
        if self._polling:
            least = self.least_seconds * 1.1
            self.least_seconds = busy if busy < least else least
        if 0 < (posted_at := posted * 1e-9) < began:
            counters.queue_seconds += began - posted_at
        self.pause_seconds, self._answered_at = posted_at - self._answered_at, began + busy

    def finish(self) -> None:
        """Has an executor answer the posted call, if there is one, and then close the channel."""
        self.closing = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._close_socket()
        self.burst.model.registry.release_memory()
        self.closed.set()

    def _reply(self, slot: int, reply: pb.ExecutionReply) -> None:
        # A request that only ran out of time is kept, so that its next call is quick.
        if reply.status.code not in (pb.NONE, _MISSED_DEADLINE) or not reply.output_sufficient_size:
            self.burst.slots.pop(slot, None)
        self._send(reply, kept=slot in self.burst.slots)

    def _send(self, reply: pb.ExecutionReply, kept: bool) -> None:
        body = reply.SerializeToString()
        if len(body) > limits.MESSAGE_BYTES:
            error = errors.past_limit("bytes in a reply", len(body), limits.MESSAGE_BYTES)
            return self._send(wire.encode_failure(error), kept=False)
        self._mailbox[mailbox.REPLY_BODY_AT : mailbox.REPLY_BODY_AT + len(body)] = body
        return self._publish(REPLY.pack(mailbox.KEPT if kept else mailbox.NOT_KEPT, len(body)))

    def _publish(self, fields: bytes) -> None:
        sequence = self.burst.sequence
        if self._reply_word.publish(sequence, fields):
            self._ring(sequence)


def decode_call(memory: memoryview) -> tuple[int, int, int, bytes]:
    """A private copy of the posted call: slot, mode, deadline, and the invocation or b""."""
    slot, mode, length, deadline = _unpack_call(memory, CALL_AT)
    if slot >= SLOTS or mode > CHECK or length > MESSAGE_BYTES or deadline < -1:
        raise InvalidArgumentError(
            f"the mailbox holds no valid call: slot {slot}, mode {mode}, length {length}, "
            f"deadline {deadline}"
        )
    if not length:
        return slot, mode, deadline, b""
    return slot, mode, deadline, bytes(memory[REQUEST_BODY_AT : REQUEST_BODY_AT + length])
