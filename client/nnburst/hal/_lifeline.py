"""The socket whose closing tells the daemon that this client has gone."""

import _thread
import os
from collections import deque
from contextlib import suppress

from nnburst_shared.contract.errors import DeadObjectError, DeviceUnavailableError, os_errors
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import forking, sockets
from nnburst_shared.system.finalizers import Finalizer


class Lifeline:
    """The lifeline also carries releases and cancellations.

    These come from finalisers, which can run inside any other call, and from calls whose deadline
    has passed. So sending one takes no lock, never blocks, and never fails.
    """

    def __init__(self, path: str, secret: bytes, deadline: int | None) -> None:
        if not os.path.exists(path):
            raise DeviceUnavailableError(
                "the driver sees another /dev/shm than this process, so they cannot share tensors; "
                "give both the same one (Docker: --ipc=host or --ipc=container:NAME; Kubernetes: "
                "one Memory emptyDir mounted at /dev/shm in both containers)"
            )
        with (
            os_errors("cannot reach the driver", DeadObjectError),
            sockets.connecting(path, deadline) as self._socket,
        ):
            self._socket.send(secret, sockets.NO_WAIT)
            self._close_socket = Finalizer(self, self._socket.close, in_children=True)
        self._backlog: deque[bytes] = deque()
        self._no_flusher = True
        self._hang_up = Finalizer(self, sockets.hang_up, self._socket)
        forking.watch(self)

    def notify(self, kind: pb.Notice.Kind.ValueType, object_id: int, value: int = 0) -> None:
        packet = pb.Notice(kind=kind, id=object_id, value=value).SerializeToString()
        if not self._try_send(packet):
            self._backlog.append(packet)
            self._start_flusher()

    def is_cut(self) -> bool:
        """Whether the daemon has gone. It sends nothing, so anything to read is the end."""
        return sockets.receive(self._socket, 1) is not None

    def wait_until_cut(self) -> None:
        sockets.wait_until_ready(self._socket, None)

    def close(self) -> None:
        self._hang_up()
        self._close_socket()

    def _after_fork(self) -> None:
        self._close_socket()

    def _try_send(self, packet: bytes) -> bool:
        try:
            self._socket.send(packet, sockets.NO_WAIT)
        except BlockingIOError:
            return False
        except OSError:
            pass  # The session is over, which released everything.
        return True

    def _start_flusher(self) -> None:
        # threading.Thread takes locks, and at interpreter shutdown no thread can start.
        with suppress(AttributeError, RuntimeError):
            del self._no_flusher  # An atomic test-and-clear.
            _thread.start_new_thread(self._flush, ())

    def _flush(self) -> None:
        while self._backlog:
            if self._try_send(self._backlog[0]):
                self._backlog.popleft()
            else:
                with suppress(OSError, ValueError):  # Closed meanwhile.
                    sockets.wait_until_ready(self._socket, None, writable=True)
        self._no_flusher = True
        if self._backlog:
            self._start_flusher()
