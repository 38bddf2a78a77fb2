"""The calling end of a channel. Clients use it, and so does the daemon for calls over gRPC."""

import os
import socket
import struct
from collections.abc import Callable
from typing import Self

from google.protobuf.message import DecodeError

from ..contract import limits, wire
from ..contract.errors import (
    DeadObjectError,
    GeneralFailureError,
    MissedDeadlineError,
    os_errors,
    past_limit,
)
from ..contract.types import ExecutionResult
from ..proto import hal_pb2 as pb
from ..system import forking, sockets, waiting
from ..system.clock import check_deadline, now, seconds_left
from ..system.finalizers import Finalizer
from . import mailbox, polling
from .end import ChannelEnd
from .mailbox import CALL, REPEATED, REPLY, REPLY_AT, RUN, SEQUENCE_MASK
from .polling import ASLEEP, CAUGHT

# Past this, the wake-up that polling saves is a small part of the run.
_POLL_NS = 1_000_000
# Less than a sleep and a wake-up cost, and enough for a quick model that is not kept waiting.
_SHORT_POLL_NS = 20_000
# A sleeping caller rings again this often, so that a damaged mailbox cannot strand it.
RECHECK_SECONDS = 0.25
_pack_call, _unpack_reply = CALL.pack, REPLY.unpack_from


class Caller(ChannelEnd):
    """Carries one call at a time. `cancel` is told the sequence of a call that was given up."""

    def __init__(
        self, peer: sockets.RawSocket, descriptor: int, polls: bool, cancel: Callable[[int], None]
    ) -> None:
        super().__init__(peer, descriptor, polls)
        peer.setblocking(True)  # So that a wait without a deadline is one system call.
        recheck = struct.pack("ll", 0, int(RECHECK_SECONDS * 1e6))
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, recheck)
        self.sequence = 0
        self._cancel = cancel
        self._backoff = polling.PollingBackoff(_POLL_NS, _SHORT_POLL_NS)
        self._is_unanswered = False
        self._bound: dict[bytes, tuple[int, ExecutionResult]] = {}
        """For each request that the worker has kept: its slot, and its latest result."""
        self._request_in_slot = [b""] * mailbox.SLOTS
        self._next_slot = 0
        self._posted: tuple[bytes, int, ExecutionResult | None, int | None] = (b"", 0, None, None)
        self._recheck_at = 0
        self._hang_up = Finalizer(self, sockets.hang_up, peer)
        forking.watch(self)

    @classmethod
    def connect(
        cls, path: str, ticket: bytes, cancel: Callable[[int], None], deadline: int | None
    ) -> Self:
        with (
            os_errors("cannot reach the model's worker", DeadObjectError),
            sockets.connecting(path, deadline) as peer,
        ):
            peer.send(ticket + bytes((polling.is_available(),)), sockets.NO_WAIT)
            answer, descriptor = sockets.receive_descriptor(peer, deadline)
            if descriptor is None:
                raise DeadObjectError("the model's worker did not accept the burst")
            try:
                return cls(peer, descriptor, answer == b"\1", cancel)
            finally:
                os.close(descriptor)

    def execute(self, invocation: bytes, deadline: int | None, mode: int) -> ExecutionResult:
        """Runs an encoded Invocation. If the wait ends early, the run is cancelled."""
        if deadline is not None:
            deadline = check_deadline(deadline)
        if self._is_unanswered:
            self.wait_until_released(deadline)
        if bound := self._bound.get(invocation):
            slot, result = bound
            kind, length = self._exchange(slot, mode, 0, deadline)
            if kind == REPEATED:
                self._is_unanswered = False
                return result
            if kind != mailbox.UNBOUND:
                return self._read_reply(invocation, slot, kind, length)
        else:
            slot = self._next_slot
        length = self._write(invocation)
        return self._read_reply(invocation, slot, *self._exchange(slot, mode, length, deadline))

    def post(self, invocation: bytes, deadline: int | None) -> None:
        """Starts a call without waiting. The worker must have let go of the last one."""
        deadline = check_deadline(deadline)
        slot, result = self._bound.get(invocation) or (self._next_slot, None)
        fields = _pack_call(slot, RUN, 0 if result else self._write(invocation), deadline or -1)
        self._posted, self._recheck_at = (invocation, slot, result, deadline), 0
        self._is_unanswered = True
        self.sequence = (self.sequence + 1) & SEQUENCE_MASK
        if self._request_word.publish(self.sequence, fields):
            self._ring(self.sequence)

    def poll(self) -> ExecutionResult | None:
        """The posted call's result, or None.

        After None, call it again when `fileno` is readable, at the deadline, or after
        RECHECK_SECONDS, whichever comes first.
        """
        invocation, slot, result, deadline = self._posted
        try:
            if not self._has_replied(deadline):
                return None
        except Exception as error:
            self._after_failed_wait(error, self.sequence)
            raise
        if self._reply_word.read() != self.sequence:
            raise _damaged()
        kind, length = _unpack_reply(self._mailbox, REPLY_AT)
        if kind == REPEATED and result:
            self._is_unanswered = False
            return result
        if kind != mailbox.UNBOUND:
            return self._read_reply(invocation, slot, kind, length)
        self._bound.pop(invocation, None)
        self.post(invocation, deadline)
        return self.poll()

    def fileno(self) -> int:
        return self._socket.fileno()

    def cancel(self, sequence: int | None = None) -> None:
        """Cancels a call, by default the latest that was posted. Any thread may call this."""
        if sequence is None:
            sequence = self._request_word.read()
        self._given_up[0] = sequence + 1  # This keeps it from starting. The daemon ends its run.
        self._cancel(sequence)

    @property
    def is_released(self) -> bool:
        """Whether the worker has let go of the last call."""
        return not self._is_unanswered or self._request_word.read() == self._reply_word.read()

    def wait_until_released(self, deadline: int | None) -> None:
        if not self._is_unanswered:
            return
        # Ctrl-C may have struck between any two steps of the call, so only the mailbox is trusted.
        while True:
            self.sequence = self._request_word.read()
            if (seen := self._reply_word.read()) == self.sequence:
                break
            self._ring(self.sequence)
            if self._reply_word.wait(seen, 0) == ASLEEP:
                self._sleep(seen, deadline)
        self._bound.clear()
        self._is_unanswered = False

    def close(self) -> None:
        """Ends the channel, and wakes a thread that waits on it."""
        self._hang_up()

    def _after_fork(self) -> None:
        self._close_socket()

    def _exchange(self, slot: int, mode: int, length: int, deadline: int | None) -> tuple[int, int]:
        """Posts a call, waits, and returns the kind and the length of the reply."""
        self._is_unanswered = True
        previous, backoff = self.sequence, self._backoff
        self.sequence = sequence = (previous + 1) & SEQUENCE_MASK
        try:
            if self._request_word.publish(sequence, _pack_call(slot, mode, length, deadline or -1)):
                self._ring(sequence)
            outcome = self._reply_word.wait(previous, backoff.window_ns)
            if outcome != CAUGHT or backoff.misses:
                backoff.record(outcome)
                if outcome == ASLEEP:
                    self._sleep(previous, deadline)
        except BaseException as error:
            self._after_failed_wait(error, sequence)
            raise
        if self._reply_word.read() != sequence:
            raise _damaged()
        return _unpack_reply(self._mailbox, REPLY_AT)

    def _write(self, invocation: bytes) -> int:
        if (length := len(invocation)) > limits.MESSAGE_BYTES:
            raise past_limit("bytes in a request", length, limits.MESSAGE_BYTES)
        self._mailbox[mailbox.REQUEST_BODY_AT : mailbox.REQUEST_BODY_AT + length] = invocation
        return length

    def _after_failed_wait(self, error: BaseException, sequence: int) -> None:
        if isinstance(error, DeadObjectError):
            error.was_running = self._started[0] == sequence
        else:
            self.cancel()

    def _has_replied(self, deadline: int | None) -> bool:
        seen = (self.sequence - 1) & SEQUENCE_MASK
        if self._reply_word.wait(seen, 0) != ASLEEP:
            return True
        while (doorbell := sockets.receive(self._socket, 1)) is not None:
            if self._is_reply_ready(doorbell, seen, deadline):
                return True
        is_overdue = 0 < self._recheck_at <= now() or not seconds_left(deadline)
        if is_overdue or not self._recheck_at:
            self._recheck_at = now() + int(RECHECK_SECONDS * 1e9)
        return is_overdue and self._is_reply_ready(None, seen, deadline)

    def _sleep(self, seen: int, deadline: int | None) -> None:
        """Blocks until the reply word is other than `seen`."""
        while True:
            try:
                if deadline is None and socket.socket.__module__ == "socket":
                    doorbell: bytes | None = self._socket.recv(1)
                else:  # Blocking in recv() would miss the deadline, or stall green threads.
                    seconds = seconds_left(deadline, RECHECK_SECONDS)
                    waiting.wait_for_descriptor(self._socket.fileno(), seconds)
                    doorbell = sockets.receive(self._socket, 1)
            except BlockingIOError:
                doorbell = None
            except ConnectionError:
                doorbell = b""
            if self._is_reply_ready(doorbell, seen, deadline):
                return

    def _is_reply_ready(self, doorbell: bytes | None, seen: int, deadline: int | None) -> bool:
        """`doorbell` is the byte that came; None after a silence; b"" if the worker has gone."""
        # Without atomics, only this call's own byte says that the whole reply is visible.
        is_ordered = self._polling or not doorbell or doorbell[0] == self.sequence & 0xFF
        if is_ordered and self._reply_word.read() != seen:
            return True
        if doorbell == b"":
            raise DeadObjectError("the model's worker has gone; `nnburst status` gives the reason")
        if doorbell is None:
            if not seconds_left(deadline):
                raise MissedDeadlineError("the model did not answer by the deadline")
            if self._request_word.read() != self.sequence:
                raise _damaged()
            self._ring(self.sequence)
        return False

    def _read_reply(self, invocation: bytes, slot: int, kind: int, length: int) -> ExecutionResult:
        if kind not in (mailbox.KEPT, mailbox.NOT_KEPT):
            raise _damaged()
        body = self._mailbox[mailbox.REPLY_BODY_AT : mailbox.REPLY_BODY_AT + length]
        try:
            reply = pb.ExecutionReply.FromString(bytes(body))
        except DecodeError:
            raise _damaged() from None
        replaced = self._request_in_slot[slot]
        if self._bound.get(replaced, (None,))[0] == slot:
            del self._bound[replaced]
        self._is_unanswered = False
        result = wire.decode_result(reply)
        if kind == mailbox.KEPT:
            self._request_in_slot[slot] = invocation
            self._bound[invocation] = slot, result
            if slot == self._next_slot:
                self._next_slot = (slot + 1) % mailbox.SLOTS
        return result


def _damaged() -> GeneralFailureError:
    return GeneralFailureError("something overwrote the burst's mailbox")
