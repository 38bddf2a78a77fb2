"""What both ends of a channel have."""

import mmap

from ..system.finalizers import Finalizer
from ..system.sockets import NO_WAIT, RawSocket
from . import mailbox
from .mailbox import DOORBELLS
from .polling import word_at


class ChannelEnd:
    def __init__(self, peer: RawSocket, descriptor: int, polling: bool) -> None:
        self._socket = peer
        self._close_socket = Finalizer(self, peer.close, in_children=True)
        self._polling = polling
        self._mailbox = memoryview(mmap.mmap(descriptor, mailbox.SIZE))
        self._request_word = word_at(self._mailbox[mailbox.REQUEST_HEAD], polling)
        self._reply_word = word_at(self._mailbox[mailbox.REPLY_HEAD], polling)
        self._started = self._mailbox[mailbox.STARTED].cast("I")
        self._given_up = self._mailbox[mailbox.GIVEN_UP].cast("I")

    def _ring(self, sequence: int) -> None:
        try:  # noqa: SIM105 (contextlib.suppress costs a microsecond)
            self._socket.send(DOORBELLS[sequence & 0xFF], NO_WAIT)
        except OSError:
            pass  # A full socket wakes the peer anyway, and a closed one is seen on reading.
