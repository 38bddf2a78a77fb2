"""Whether a burst's call is still wanted, and how to end one that is not."""

import threading

from nnburst_shared.channel import mailbox
from nnburst_shared.channel.mailbox import CALL_AT
from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.system.clock import check_deadline

from ..handling.request import Request
from .slots import Slots


class Cancellation:
    """Calls are known by their sequence numbers."""

    def __init__(self, slots: Slots, lock: threading.Lock) -> None:
        """`lock` is the one that guards `slots`."""
        self.given_up = memoryview(bytes(8)).cast("I")
        """The words of the mailbox in which the client marks the calls that it has given up."""
        self.request_head = memoryview(bytes(mailbox.REQUEST_HEAD.stop))
        self.running: tuple[int, Request] | None = None
        self.cancelled = -1
        self.is_abandoned = False
        self._slots = slots
        self._lock = lock

    def check_wanted(self, sequence: int, deadline: int) -> None:
        if self.is_abandoned or self.cancelled == sequence or self.given_up[0] == sequence + 1:
            raise cancelled_error()
        if deadline != -1:
            try:
                check_deadline(deadline)
            except MissedDeadlineError:  # It was in time when it arrived, so this is transient.
                raise MissedDeadlineError("the deadline passed while the call waited") from None

    def is_posted_call_wanted(self) -> bool:
        """It reads the mailbox, so it also knows of a call that the C loop is running."""
        head = self.request_head
        try:
            self.check_wanted(head.cast("I")[0] >> 1, mailbox.CALL.unpack_from(head, CALL_AT)[-1])
        except MissedDeadlineError:
            return False
        return True

    def cancel(self, sequence: int) -> None:
        """Ends the call if it runs, and keeps it from starting if it waits."""
        with self._lock:
            self.cancelled, slots = sequence, self._slots
            # The run may be just ending. Either way, what has been cancelled never runs again.
            if slots.native and (in_loop := slots.native.cancel(sequence)) and in_loop.cancel:
                slots.remove(lambda other: other.native is in_loop)
                in_loop.cancel()
            number, request = self.running or (None, None)
            if number == sequence and request and request.can_cancel:
                slots.remove(lambda other: other is request)
                request.cancel()

    def wait(self) -> None:
        """A `cancel` that is under way must finish before the next call can start."""
        with self._lock:
            pass

    def forget(self) -> None:
        """Called as the sequence number wraps, so that no cancellation hits a later call."""
        self.cancel(-1)
        self.given_up[0] = self.given_up[1] = 0


def cancelled_error() -> MissedDeadlineError:
    return MissedDeadlineError("the execution was cancelled")
