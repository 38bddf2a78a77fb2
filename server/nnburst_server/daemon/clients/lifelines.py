"""The sockets through which the kernel reports a client's death, and clients send notices."""

import logging
import selectors
import socket
import threading

from google.protobuf.message import DecodeError

from nnburst_shared.contract.errors import DeadObjectError
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import sockets

from .burst import BurstHandle
from .sessions import Session, Sessions

_PACKET_BYTES = 64
_log = logging.getLogger(__name__)


class Lifelines:
    def __init__(self, path: str, sessions: Sessions) -> None:
        self.path = path
        self._sessions = sessions
        self._listener = sockets.listen(path)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._session_of: dict[socket.socket, Session] = {}
        threading.Thread(target=self._run, name="lifelines", daemon=True).start()

    def _run(self) -> None:
        while True:
            for key, _ in self._selector.select():
                try:
                    if key.data:
                        self._read(key.data)
                    elif peer := sockets.accept(self._listener):
                        self._selector.register(peer, selectors.EVENT_READ, peer)
                except Exception:  # Without this thread, no client's death would be noticed.
                    _log.exception("a client's lifeline failed")

    def _read(self, peer: socket.socket) -> None:
        try:
            while packet := sockets.receive(peer, _PACKET_BYTES):
                if session := self._session_of.get(peer):
                    _act_on(pb.Notice.FromString(packet), session)
                else:
                    self._session_of[peer] = self._sessions.get(packet)
                    self._session_of[peer].lifeline_connected.set()
                    self._session_of[peer].client.pid = sockets.credentials(peer)[0]
            if packet is None:
                return
        except (DecodeError, DeadObjectError):
            pass
        self._selector.unregister(peer)
        peer.close()
        if session := self._session_of.pop(peer, None):
            self._sessions.close(session)


def _act_on(notice: pb.Notice, session: Session) -> None:
    if notice.kind == pb.Notice.RELEASE_OBJECT:
        session.release(notice.id)
    elif burst := session.find(notice.id, BurstHandle):
        if notice.kind == pb.Notice.RELEASE_MEMORY:
            burst.release_memory(notice.value, wait=False)
        elif notice.kind == pb.Notice.CANCEL:
            burst.give_up(notice.value)
