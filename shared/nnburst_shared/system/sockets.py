"""Unix sockets that admit one user.

A client's sockets are of the C type, which green-thread libraries do not replace. They behave the
same whether the process was patched before or after they were made.
"""

import _socket
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..contract.errors import MissedDeadlineError
from . import waiting
from .clock import seconds_left

RawSocket = _socket.socket
NO_WAIT = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
RETRY_ACCEPT_SECONDS = 0.02
_CREDENTIALS = struct.Struct("iII")
_DESCRIPTOR = struct.Struct("i")
_FULL_BACKLOG_SECONDS = 0.01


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
    except BlockingIOError:
        return None
    except OSError:  # Descriptors have run out. The listener stays readable, so a loop would spin.
        waiting.sleep(RETRY_ACCEPT_SECONDS)
        return None
    if credentials(peer)[1] != os.geteuid():
        peer.close()
        return None
    peer.setblocking(False)
    return peer


def credentials(peer: socket.socket) -> tuple[int, ...]:
    """Its pid, user and group. The pid is 0 in a container whose ids this one cannot see."""
    found = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(found)


@contextmanager
def connecting(
    path: str, deadline: int | None, kind: int = socket.SOCK_SEQPACKET
) -> Iterator[RawSocket]:
    """Yields a connected, non-blocking socket. It is closed only if the block fails."""
    peer = RawSocket(socket.AF_UNIX, kind)
    try:
        peer.setblocking(False)
        while True:
            try:
                peer.connect(path)
                break
            except BlockingIOError:
                if not seconds_left(deadline):
                    raise _no_answer() from None
                waiting.sleep(seconds_left(deadline, _FULL_BACKLOG_SECONDS))
        yield peer
    except BaseException:
        peer.close()
        raise


def wait_until_ready(peer: RawSocket, deadline: int | None, writable: bool = False) -> None:
    if not waiting.wait_for_descriptor(peer.fileno(), seconds_left(deadline), writable):
        raise _no_answer()


def receive_descriptors(
    peer: RawSocket, deadline: int | None, size: int = 1, most: int = 1
) -> tuple[bytes, list[int]]:
    """The next packet's first bytes, and the descriptors that came with it."""
    wait_until_ready(peer, deadline)
    room = socket.CMSG_LEN(most * _DESCRIPTOR.size)
    packet, attachments, _, _ = peer.recvmsg(size, room, socket.MSG_CMSG_CLOEXEC)
    return packet, [n for _, _, data in attachments for (n,) in _DESCRIPTOR.iter_unpack(data)]


def hang_up(peer: RawSocket) -> None:
    """Ends the connection, also for a thread that waits on it and a process that inherited it."""
    with suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def receive(peer: RawSocket, size: int) -> bytes | None:
    """The next packet; b"" once the peer has gone; None if there is none yet."""
    try:
        return peer.recv(size, NO_WAIT)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _no_answer() -> MissedDeadlineError:
    return MissedDeadlineError("the driver did not answer by the deadline")
