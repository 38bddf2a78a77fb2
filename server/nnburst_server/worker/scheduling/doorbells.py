"""The thread that listens to the channels' sockets."""

import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress

from ..channel.end import Channel


class Doorbells:
    """`on_ring` gets a channel that has rung or hung up. `on_alarm` follows writes to `alarm`."""

    def __init__(self, on_ring: Callable[[Channel], None], on_alarm: Callable[[], None]) -> None:
        self.alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._on_ring = on_ring
        self._on_alarm = on_alarm
        self._lock = threading.Lock()
        self._channels: dict[int, Channel] = {}
        self._epoll = select.epoll()
        self._epoll.register(self.alarm, select.EPOLLIN)
        threading.Thread(target=self._listen, name="doorbells", daemon=True).start()

    def add(self, channel: Channel) -> None:
        with self._lock:
            self._channels[channel.descriptor] = channel
            self._epoll.register(channel.descriptor, select.EPOLLIN)

    def answer_now(self) -> None:
        """Answers those that have rung, without waiting for the thread."""
        self._answer(self._epoll.poll(0))

    def _listen(self) -> None:
        while True:
            self._answer(self._epoll.poll())

    def _answer(self, events: list[tuple[int, int]]) -> None:
        with self._lock:
            for descriptor, _ in events:
                if channel := self._channels.get(descriptor):
                    if not channel.read_doorbell():  # From here on it may be closed.
                        del self._channels[descriptor]
                        self._epoll.unregister(descriptor)
                        channel.closing = True
                    self._on_ring(channel)
                elif descriptor == self.alarm:
                    with suppress(BlockingIOError):
                        os.eventfd_read(self.alarm)
                        self._on_alarm()
