"""The calling end of a channel. Clients use it, and so does the daemon for calls over gRPC."""

import os
import socket
import struct
from collections.abc import Callable, Sequence
from typing import NoReturn, Self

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
from . import mailbox, packed_shapes, polling
from .end import ChannelEnd
from .mailbox import HAND_OFF, REPLY, REPLY_AT, RESHAPED, RUN, SEQUENCE_MASK, SOCKET_ONLY

# A sleeping caller rings again this often, so that a damaged mailbox cannot strand it.
RECHECK_SECONDS = 0.25
_RUN_RESHAPED = RUN + RESHAPED


class Caller(ChannelEnd):
    """Carries one call at a time. `cancel` is told the sequence of a call that was given up."""

    def __init__(
        self,
        peer: sockets.RawSocket,
        answer: bytes,
        descriptors: Sequence[int],
        cancel: Callable[[int], None],
    ) -> None:
        """`answer` and `descriptors` are what the worker sent when it accepted the channel."""
        super().__init__(peer, descriptors[0], version=answer[0])
        self._sender: polling.Sender = polling.PlainSender(self._mailbox, peer)
        if self.version == HAND_OFF:
            (number,) = mailbox.CHANNEL_NUMBER.unpack(answer[1:])
            self._sender = polling.native_sender(self._mailbox, peer, descriptors[1], number)
        peer.setblocking(True)  # So that a wait without a deadline is one system call.
        recheck = struct.pack("ll", 0, int(RECHECK_SECONDS * 1e6))
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, recheck)
        self.sequence = 0
        self._told_version = 0
        """A version with models of its own binds requests anew, so whole replies bring it."""
        self._updated_version = self._mailbox[mailbox.UPDATED_VERSION].cast("q")
        self._cancel = cancel
        self._is_unanswered = False
        self._is_cancelled = False
        """Whether the unanswered call has been given up. Its results then reach nobody."""
        self._bound: dict[bytes, tuple[int, ExecutionResult]] = {}
        """For each request that the worker has kept: its slot, and its latest result."""
        self._request_in_slot = [b""] * mailbox.SLOTS
        self._next_slot = 0
        self._posted: tuple[bytes, int, ExecutionResult | None, int | None] = (b"", 0, None, None)
        self._recheck_at = 0
        self._hang_up = Finalizer(self, sockets.hang_up, peer)
        forking.watch(self)

    @property
    def model_version(self) -> int:
        """Of the latest answer."""
        return max(self._told_version, self._updated_version[0])

    @classmethod
    def connect(
        cls, path: str, ticket: bytes, cancel: Callable[[int], None], deadline: int | None
    ) -> Self:
        with (
            os_errors("cannot reach the model's worker", DeadObjectError),
            sockets.connecting(path, deadline) as peer,
        ):
            version = HAND_OFF if polling.is_available() else SOCKET_ONLY
            peer.send(ticket + bytes((version,)), sockets.NO_WAIT)
            size = 1 + mailbox.CHANNEL_NUMBER.size
            answer, descriptors = sockets.receive_descriptors(peer, deadline, size, most=2)
            try:
                if not answer or len(descriptors) != 1 + (answer[0] == HAND_OFF):
                    raise DeadObjectError("the model's worker did not accept the burst")
                return cls(peer, answer, descriptors, cancel)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)

    def execute(self, invocation: bytes, deadline: int | None, mode: int) -> ExecutionResult:
        """Runs an encoded Invocation. If the wait ends early, the run is cancelled."""
        if deadline is not None:
            deadline = check_deadline(deadline)
        if self._is_unanswered:
            self.wait_until_released(deadline)
        if bound := self._bound.get(invocation):
            slot, result = bound
            if (shapes := self._exchange(slot, mode, b"", deadline)) is not None:
                if shapes:
                    result = self._with_shapes(invocation, shapes)
                if self._is_cancelled:
                    self._refuse_reply()
                self._is_unanswered = False
                return result
            if self._reply_kind() != mailbox.UNBOUND:
                return self._read_reply(invocation, slot)
        else:
            slot = self._next_slot
        self._exchange(slot, mode, _checked(invocation), deadline)
        return self._read_reply(invocation, slot)

    def execute_reshaped(self, invocation: bytes, shapes: bytes, deadline: int | None) -> bytes:
        """Runs an Invocation with other shapes of its inputs, and returns those of its outputs."""
        if deadline is not None:
            deadline = check_deadline(deadline)
        if self._is_unanswered:
            self.wait_until_released(deadline)
        while True:
            if not (bound := self._bound.get(invocation)):
                self.execute(invocation, deadline, mailbox.CHECK)
            elif results := self._exchange(bound[0], _RUN_RESHAPED, shapes, deadline):
                if self._is_cancelled:
                    self._refuse_reply()
                self._is_unanswered = False
                return results
            elif self._reply_kind() == mailbox.UNBOUND:
                del self._bound[invocation]
                if self._is_cancelled:
                    self._refuse_reply()
                self._is_unanswered = False
            else:
                self._read_reply(invocation, bound[0])  # Raises the call's error.
                raise _damaged()

    def post(self, invocation: bytes, deadline: int | None) -> None:
        """Starts a call without waiting. The worker must have let go of the last one."""
        deadline = check_deadline(deadline)
        slot, result = self._bound.get(invocation) or (self._next_slot, None)
        body = b"" if result else _checked(invocation)
        self._posted, self._recheck_at = (invocation, slot, result, deadline), 0
        self._is_unanswered = True
        self.sequence = (self.sequence + 1) & SEQUENCE_MASK
        self._sender.post(self.sequence, slot, RUN, body, deadline)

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
        if (shapes := self._read_shapes()) is not None and result:
            if shapes:
                result = self._with_shapes(invocation, shapes)
            if self._is_cancelled:
                self._refuse_reply()
            self._is_unanswered = False
            return result
        if self._reply_kind() != mailbox.UNBOUND:
            return self._read_reply(invocation, slot)
        self._bound.pop(invocation, None)
        self.post(invocation, deadline)
        return self.poll()

    def fileno(self) -> int:
        return self._socket.fileno()

    def cancel(self, sequence: int | None = None) -> None:
        """Cancels a call, by default the latest that was posted. Any thread may call this."""
        if sequence is None:
            sequence = self._request_word.read()
        # No function is called between this test and the mark, nor between a caller's test of the
        # mark and its taking the reply. So a call either returns results or is undone, never both.
        if self._is_unanswered and sequence == self.sequence:
            self._is_cancelled = True
            self.give_up(sequence)
        self._cancel(sequence)

    def undo(self) -> None:
        self.give_up(self.sequence)

    def give_up(self, sequence: int) -> None:
        """Keeps a call from starting. If it has run, its change to the state is undone."""
        if not 0 < sequence <= self._given_up[0] <= sequence + 1:
            self._given_up[1] = sequence + 1
        self._given_up[0] = sequence + 1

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
            if self._reply_word.mark_asleep(seen):
                self._sleep(seen, deadline)
        self._bound.clear()
        self._is_unanswered = self._is_cancelled = False

    def close(self) -> None:
        """Ends the channel, and wakes a thread that waits on it."""
        self._hang_up()

    def _after_fork(self) -> None:
        self._close_socket()

    def _exchange(self, slot: int, mode: int, body: bytes, deadline: int | None) -> bytes | None:
        """Posts a call, waits for the reply, and returns what `_read_shapes` does."""
        self._is_unanswered = True
        previous = self.sequence
        self.sequence = sequence = (previous + 1) & SEQUENCE_MASK
        try:
            if (shapes := self._sender.exchange(sequence, slot, mode, body, deadline)) is not None:
                return shapes
            if self._reply_word.mark_asleep(previous):
                self._sleep(previous, deadline)
        except BaseException as error:
            self._after_failed_wait(error, sequence)
            raise
        return self._read_shapes()

    def _refuse_reply(self) -> NoReturn:
        self.give_up(self.sequence)  # The thread that cancels may not have got that far.
        raise MissedDeadlineError("the execution was cancelled")

    def _read_shapes(self) -> bytes | None:
        """The packed shapes of a success, which are b"" if they are as before. Else None."""
        if self._reply_word.read() != self.sequence:
            raise _damaged()
        kind = self._reply_kind()
        if kind not in (mailbox.REPEATED, mailbox.SHAPES):
            return None
        return self._reply_body() if kind == mailbox.SHAPES else b""

    def _reply_kind(self) -> int:
        kind: int = REPLY.unpack_from(self._mailbox, REPLY_AT)[0]
        return kind

    def _reply_body(self) -> bytes:
        length = REPLY.unpack_from(self._mailbox, REPLY_AT)[1]
        return bytes(self._mailbox[mailbox.REPLY_BODY_AT : mailbox.REPLY_BODY_AT + length])

    def _with_shapes(self, invocation: bytes, shapes: bytes) -> ExecutionResult:
        slot, earlier = self._bound[invocation]
        try:
            result = ExecutionResult(packed_shapes.unpack_outputs(shapes, earlier.output_shapes))
        except (ValueError, IndexError):
            raise _damaged() from None
        self._bound[invocation] = slot, result
        return result

    def _after_failed_wait(self, error: BaseException, sequence: int) -> None:
        if isinstance(error, DeadObjectError):
            error.was_running = self._started[0] == sequence
        else:
            self.cancel()

    def _has_replied(self, deadline: int | None) -> bool:
        seen = (self.sequence - 1) & SEQUENCE_MASK
        if not self._reply_word.mark_asleep(seen):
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

    def _read_reply(self, invocation: bytes, slot: int) -> ExecutionResult:
        if (kind := self._reply_kind()) not in (mailbox.KEPT, mailbox.NOT_KEPT):
            raise _damaged()
        try:
            reply = pb.ExecutionReply.FromString(self._reply_body())
        except DecodeError:
            raise _damaged() from None
        replaced = self._request_in_slot[slot]
        if self._bound.get(replaced, (None,))[0] == slot:
            del self._bound[replaced]
        if self._is_cancelled:
            self._refuse_reply()
        self._is_unanswered = False
        self._told_version = reply.version
        result = wire.decode_result(reply)
        if kind == mailbox.KEPT:
            self._request_in_slot[slot] = invocation
            self._bound[invocation] = slot, result
            if slot == self._next_slot:
                self._next_slot = (slot + 1) % mailbox.SLOTS
        return result


def _checked(invocation: bytes) -> bytes:
    if len(invocation) > limits.MESSAGE_BYTES:
        raise past_limit("bytes in a request", len(invocation), limits.MESSAGE_BYTES)
    return invocation


def _damaged() -> GeneralFailureError:
    return GeneralFailureError("something overwrote the burst's mailbox")
