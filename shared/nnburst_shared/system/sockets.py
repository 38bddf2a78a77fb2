"""Unix packet sockets that admit one user."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..contract.errors import MissedDeadlineError
from .clock import seconds_left

NO_WAIT = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
_CREDENTIALS = struct.Struct("iII")


def listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    os.fchmod(listener.fileno(), 0o600)  # bind() gives the file this mode.
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    """The next connection, unless it has gone or comes from another user."""
    try:
        peer, _ = listener.accept()
    except OSError:
        return None
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
        peer.close()
        return None
    peer.setblocking(False)
    return peer


@contextmanager
def handshake(path: str, greeting: bytes, deadline: int | None) -> Iterator[socket.socket]:
    """Connects and greets. The socket obeys the deadline, and is closed if the block fails."""
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        try:
            peer.settimeout(max(seconds_left(deadline), 1e-6))
            peer.connect(path)
            peer.send(greeting, socket.MSG_NOSIGNAL)
            yield peer
        except TimeoutError:
            raise MissedDeadlineError("the driver did not answer by the deadline") from None
    except BaseException:
        peer.close()
        raise


def hang_up(peer: socket.socket) -> None:
    """Ends the connection, also for a thread that waits on it and a process that inherited it."""
    with suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def receive(peer: socket.socket, size: int) -> bytes | None:
    """The next packet; b"" once the peer has gone; None if there is none yet."""
    try:
        return peer.recv(size, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except OSError:
        return b""
