"""Channels that wait for their doorbell."""

import os
import select

from ..channel import Channel

# One-shot, so that only one thread gets a channel.
_ON_DOORBELL = select.EPOLLIN | select.EPOLLONESHOT


class IdleChannels:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._channels: dict[int, Channel] = {}
        self._alarm = os.eventfd(0)
        self._epoll.register(self._alarm, select.EPOLLIN)

    def add(self, channel: Channel) -> None:
        self._channels[channel.descriptor] = channel
        self._epoll.register(channel.descriptor, _ON_DOORBELL)

    def watch(self, channel: Channel) -> None:
        """Watches a channel that is marked asleep. A channel that is closing is closed instead."""
        if channel.closing:
            self._epoll.unregister(channel.descriptor)
            del self._channels[channel.descriptor]
            channel.close()
        else:
            self._epoll.modify(channel.descriptor, _ON_DOORBELL)

    def hand_back(self, channel: Channel) -> None:
        """Takes back any channel. If its next call has come, the next wait returns it."""
        if not channel.closing and channel.has_call_or_sleeps():
            self.requeue(channel)
        else:
            self.watch(channel)

    def requeue(self, channel: Channel) -> None:
        """Puts a channel that has a call behind those that have rung."""
        self._epoll.modify(channel.descriptor, _ON_DOORBELL | select.EPOLLOUT)

    def wait_for_calls(self, timeout: float, most: int) -> list[Channel]:
        """Returns channels that have a call. It may return none before the timeout."""
        found = []
        for descriptor, _ in self._epoll.poll(timeout, most):
            if channel := self._channels.get(descriptor):
                if channel.answer_doorbell():
                    found.append(channel)
                else:
                    self.watch(channel)
        return found

    def end_waits(self) -> None:
        os.eventfd_write(self._alarm, 1)

    def close(self) -> None:
        self._epoll.close()
        os.close(self._alarm)
