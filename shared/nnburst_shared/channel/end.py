"""What both ends of a channel have."""

from ..system.finalizers import Finalizer
from ..system.mapping import map_file
from ..system.sockets import RawSocket
from . import mailbox
from .polling import ring, word_at


class ChannelEnd:
    def __init__(self, peer: RawSocket, descriptor: int, version: int) -> None:
        self.version = version
        self._socket = peer
        self._close_socket = Finalizer(self, peer.close, in_children=True)
        self._polling = polling = version != mailbox.SOCKET_ONLY
        self._mailbox = memoryview(map_file(descriptor, mailbox.SIZE))
        self._request_word = word_at(self._mailbox[mailbox.REQUEST_HEAD], polling)
        self._reply_word = word_at(self._mailbox[mailbox.REPLY_HEAD], polling)
        self._started = self._mailbox[mailbox.STARTED].cast("I")
        self._given_up = self._mailbox[mailbox.GIVEN_UP].cast("I")

    def _ring(self, sequence: int) -> None:
        ring(self._socket, sequence)
