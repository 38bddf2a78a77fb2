"""The calling end of a channel. Clients use it, and so does the daemon for IBurst over gRPC."""

import os
import select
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
from ..system import forking, sockets
from ..system.clock import check_deadline, seconds_left
from . import mailbox, polling
from .end import ChannelEnd
from .mailbox import CALL, REPEATED, REPLY, REPLY_AT, RUN, SEQUENCE_MASK
from .polling import ASLEEP

# Past this, the wake-up that polling saves is a small part of the run.
_POLL_NS = 1_000_000
# Less than a sleep and a wake-up cost, and enough for a quick model that is not kept waiting.
_GLANCE_NS = 20_000
# A sleeper rings again this often, so that a damaged mailbox cannot strand it.
RECHECK_SECONDS = 0.25
_pack_call, _unpack_reply = CALL.pack, REPLY.unpack_from


class Caller(ChannelEnd):
    """Carries one call at a time. `cancel` is told the sequence of a call that was given up."""

    def __init__(
        self, peer: socket.socket, descriptor: int, polls: bool, cancel: Callable[[int], None]
    ) -> None:
        super().__init__(peer, descriptor, polls)
        peer.setblocking(True)  # So that a wait without a deadline is one system call.
        recheck = struct.pack("ll", 0, int(RECHECK_SECONDS * 1e6))
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, recheck)
        self.sequence = 0
        self._cancel = cancel
        self._waiter = polling.Waiter(self._reply_word, _POLL_NS, _GLANCE_NS)
        self._readable = select.poll()
        self._readable.register(peer, select.POLLIN)
        self._unsettled = False
        self._bound: dict[bytes, tuple[int, ExecutionResult]] = {}
        self._tenants = [b""] * mailbox.SLOTS
        self._next_slot = 0
        self._posted: tuple[bytes, int, ExecutionResult | None, int | None] = (b"", 0, None, None)
        self._hang_up = forking.finalize(self, sockets.hang_up, peer)
        forking.watch(self)

    @classmethod
    def connect(
        cls, path: str, ticket: bytes, cancel: Callable[[int], None], deadline: int | None
    ) -> Self:
        greeting = ticket + bytes((polling.is_available(),))
        with (
            os_errors("cannot reach the model's worker", DeadObjectError),
            sockets.handshake(path, greeting, deadline) as peer,
        ):
            answer, descriptors, _, _ = socket.recv_fds(peer, 1, 1)
            if not descriptors:
                raise DeadObjectError("the model's worker did not accept the burst")
            try:
                return cls(peer, descriptors[0], answer == b"\1", cancel)
            finally:
                os.close(descriptors[0])

    def execute(self, invocation: bytes, deadline: int | None, mode: int) -> ExecutionResult:
        if deadline is not None:
            deadline = check_deadline(deadline)
        if self._unsettled:
            self.settle(deadline)
        if bound := self._bound.get(invocation):
            slot, result = bound
            kind, length = self._exchange(slot, mode, 0, deadline)
            if kind == REPEATED:
                self._unsettled = False
                return result
            if kind != mailbox.UNBOUND:
                return self._accept(invocation, slot, kind, length)
        else:
            slot = self._next_slot
        length = self._write(invocation)
        return self._accept(invocation, slot, *self._exchange(slot, mode, length, deadline))

    def post(self, invocation: bytes, deadline: int | None) -> None:
        """The first half of `execute`, which never waits. The channel must be settled."""
        deadline = check_deadline(deadline)
        slot, result = self._bound.get(invocation) or (self._next_slot, None)
        fields = _pack_call(slot, RUN, 0 if result else self._write(invocation), deadline or -1)
        self._posted = invocation, slot, result, deadline
        self._unsettled = True
        self.sequence = (self.sequence + 1) & SEQUENCE_MASK
        if self._request_word.publish(self.sequence, fields):
            self._ring(self.sequence)

    def poll(self, is_overdue: bool) -> ExecutionResult | None:
        """The second half, or None: then call it again once `fileno` is readable.

        If that takes RECHECK_SECONDS, or until the deadline, call it with `is_overdue`.
        """
        invocation, slot, result, deadline = self._posted
        try:
            if not self._has_replied(is_overdue, deadline):
                return None
        except BaseException as error:
            self._abandon(error, self.sequence)
            raise
        if self._reply_word.read() != self.sequence:
            raise _damaged()
        kind, length = _unpack_reply(self._mailbox, REPLY_AT)
        if kind == REPEATED and result:
            self._unsettled = False
            return result
        if kind != mailbox.UNBOUND:
            return self._accept(invocation, slot, kind, length)
        self._bound.pop(invocation, None)
        self.post(invocation, deadline)
        return self.poll(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def is_settled(self) -> bool:
        return not self._unsettled

    def give_up(self) -> None:
        self._cancel(self._request_word.read())  # Not `sequence`, which may be unposted.

    def settle(self, deadline: int | None) -> None:
        """Waits until the worker has let go of a call that was given up."""
        if not self._unsettled:
            return
        # The mailbox is the only truth: Ctrl-C may have struck between any two steps of the call.
        while True:
            self.sequence = self._request_word.read()
            if (seen := self._reply_word.read()) == self.sequence:
                break
            self._ring(self.sequence)
            if self._reply_word.wait(seen, 0) == ASLEEP:
                self._sleep(seen, deadline)
        self._bound.clear()
        self._unsettled = False

    def close(self) -> None:
        """Ends the channel, and wakes a thread that waits on it."""
        self._hang_up()

    def _after_fork(self) -> None:
        self._close_socket()

    def _exchange(self, slot: int, mode: int, length: int, deadline: int | None) -> tuple[int, int]:
        self._unsettled = True
        previous = self.sequence
        self.sequence = sequence = (previous + 1) & SEQUENCE_MASK
        try:
            if self._request_word.publish(sequence, _pack_call(slot, mode, length, deadline or -1)):
                self._ring(sequence)
            if self._waiter.wait(previous) == ASLEEP:
                self._sleep(previous, deadline)
        except BaseException as error:
            self._abandon(error, sequence)
            raise
        if self._reply_word.read() != sequence:
            raise _damaged()
        return _unpack_reply(self._mailbox, REPLY_AT)

    def _write(self, invocation: bytes) -> int:
        if (length := len(invocation)) > limits.MESSAGE_BYTES:
            raise past_limit("bytes in a request", length, limits.MESSAGE_BYTES)
        self._mailbox[mailbox.REQUEST_BODY_AT : mailbox.REQUEST_BODY_AT + length] = invocation
        return length

    def _abandon(self, error: BaseException, sequence: int) -> None:
        if isinstance(error, DeadObjectError):
            error.was_running = self._started[0] == sequence
        else:
            self.give_up()

    def _has_replied(self, is_overdue: bool, deadline: int | None) -> bool:
        seen = (self.sequence - 1) & SEQUENCE_MASK
        if self._reply_word.wait(seen, 0) != ASLEEP:
            return True
        while True:
            doorbell = sockets.receive(self._socket, 1)
            if doorbell is None and not is_overdue:
                return False
            if self._hear(doorbell, seen, deadline):
                return True
            if doorbell is None:
                return False

    def _sleep(self, seen: int, deadline: int | None) -> None:
        """Blocks until the reply word is other than `seen`."""
        while True:
            try:
                if deadline is not None and not self._readable.poll(
                    1000 * seconds_left(deadline, RECHECK_SECONDS)
                ):
                    raise BlockingIOError
                doorbell = self._socket.recv(1)
            except BlockingIOError:
                doorbell = None
            except ConnectionError:
                doorbell = b""
            if self._hear(doorbell, seen, deadline):
                return

    def _hear(self, doorbell: bytes | None, seen: int, deadline: int | None) -> bool:
        """Whether the reply has come. `doorbell` is None after a silence, and b"" at the end."""
        # Without atomics, only this call's own byte says that the whole reply is visible.
        is_ordered = self._polling or not doorbell or doorbell[0] == self.sequence & 0xFF
        if is_ordered and self._reply_word.read() != seen:
            return True
        if not doorbell:
            self._check_peer(doorbell == b"", deadline)
        return False

    def _check_peer(self, has_gone: bool, deadline: int | None) -> None:
        if has_gone:
            raise DeadObjectError("the model's worker has gone; `nnburst status` gives the reason")
        if not seconds_left(deadline):
            raise MissedDeadlineError("the model did not answer by the deadline")
        if self._request_word.read() != self.sequence:
            raise _damaged()
        self._ring(self.sequence)

    def _accept(self, invocation: bytes, slot: int, kind: int, length: int) -> ExecutionResult:
        if kind not in (mailbox.KEPT, mailbox.NOT_KEPT):
            raise _damaged()
        body = self._mailbox[mailbox.REPLY_BODY_AT : mailbox.REPLY_BODY_AT + length]
        try:
            reply = pb.ExecutionReply.FromString(bytes(body))
        except DecodeError:
            raise _damaged() from None
        tenant = self._tenants[slot]
        if self._bound.get(tenant, (None,))[0] == slot:
            del self._bound[tenant]
        self._unsettled = False
        result = wire.decode_result(reply)
        if kind == mailbox.KEPT:
            self._tenants[slot] = invocation
            self._bound[invocation] = slot, result
            if slot == self._next_slot:
                self._next_slot = (slot + 1) % mailbox.SLOTS
        return result


def _damaged() -> GeneralFailureError:
    return GeneralFailureError("something overwrote the burst's mailbox")
