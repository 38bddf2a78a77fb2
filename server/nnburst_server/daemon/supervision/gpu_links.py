"""The daemon's end of each worker's ledger of GPU memory."""

import ctypes
import mmap
import os
import selectors
import socket
from collections import deque
from contextlib import suppress
from time import monotonic

from nnburst_shared.system import sockets

from ...native.gpu_ledger import GPUS, TENANTS, Ledger, Tenant
from ...system.processes import read_of_threads
from .process_memory import family_of

_LOOKS, _LOOK_SECONDS = 12, 0.02
# Threads that wait for the GIL, and the worker's own timers, keep waking for a moment.
_MOST_BUSY_LOOKS = 3


class GpuLink:
    def __init__(self, peer: socket.socket, descriptor: int) -> None:
        self.pid = sockets.credentials(peer)[0]
        self._peer = peer
        self._ledger = Ledger.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(Ledger)))
        self._looks: deque[tuple[float, bool]] = deque(maxlen=_LOOKS)

    @property
    def tenants(self) -> list[Tenant]:
        return list(self._ledger.tenants[: min(self._ledger.count, TENANTS)])

    @property
    def gpus(self) -> dict[int, bytes]:
        """The UUID of each that it has used, by its own number for it."""
        uuids = map(bytes, self._ledger.uuids)
        return {number: uuid for number, uuid in zip(range(GPUS), uuids, strict=True) if any(uuid)}

    def ring(self) -> None:
        with suppress(OSError):
            self._peer.send(b"\0", sockets.NO_WAIT)

    def still_since(self) -> float:
        """0 unless its threads and children have all been waiting. Call it again and again.

        A thread that waits is between two operations on the GPU. One that works may be compiling
        a kernel that it is about to launch.
        """
        looks, now = self._looks, monotonic()
        if looks and now - looks[-1][0] < _LOOK_SECONDS:
            return 0.0
        if looks and now - looks[-1][0] > _LOOKS * _LOOK_SECONDS:
            looks.clear()
        looks.append((now, is_busy := self._is_busy()))
        is_still = len(looks) == _LOOKS and sum(busy for _, busy in looks) <= _MOST_BUSY_LOOKS
        return looks[0][0] if is_still and not is_busy else 0.0

    def _is_busy(self) -> bool:
        return any(
            thread != self._ledger.own_thread and stat.rpartition(b")")[2].split()[0] in b"RDT"
            for pid in family_of(self.pid)
            for thread, stat in read_of_threads(pid, "stat")
        )


class GpuLinks:
    def __init__(self, path: str) -> None:
        self._links: dict[socket.socket, GpuLink] = {}
        self._listener, self._alarm = sockets.listen(path), os.eventfd(0)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._alarm, selectors.EVENT_READ)

    @property
    def all(self) -> list[GpuLink]:
        return list(self._links.copy().values())

    def interrupt(self) -> None:
        """Ends `wait`, from any thread."""
        os.eventfd_write(self._alarm, 1)

    def wait(self, seconds: float | None) -> None:
        """Until a worker rings, comes or goes."""
        for key, _ in self._selector.select(seconds):
            if key.data:
                self._read(key.data)
            elif key.fd == self._alarm:
                os.eventfd_read(self._alarm)
            elif peer := sockets.accept(self._listener):
                self._selector.register(peer, selectors.EVENT_READ, peer)

    def _read(self, peer: socket.socket) -> None:
        with suppress(OSError, ValueError):
            packet, descriptors, _, _ = socket.recv_fds(peer, 1, 1, socket.MSG_CMSG_CLOEXEC)
            for descriptor in descriptors:
                with open(descriptor, "rb"):
                    self._links[peer] = GpuLink(peer, descriptor)
            if packet and peer in self._links:
                return
        self._links.pop(peer, None)
        self._selector.unregister(peer)
        peer.close()
