"""The threads that serve channels: one for each core.

A channel is in one of three places. It is with an executor, which serves it and may poll it. It is
parked: marked asleep and armed in the epoll. Or, only while every executor is busy, it is in the
queue, where its next call needs no doorbell and costs the worker no system call.
"""

import select
import threading
from collections import deque
from time import monotonic

from nnburst_shared.channel.mailbox import RUN_ALONE

from .channel import Channel

# One-shot, so that only one executor gets a channel.
_ON_DOORBELL = select.EPOLLIN | select.EPOLLONESHOT
_AT_ONCE = _ON_DOORBELL | select.EPOLLOUT
_LOOK_AT_PARKED_SECONDS = 0.0005


class Executors:
    def __init__(self, count: int) -> None:
        self.epoll = select.epoll()
        self.channels: dict[int, Channel] = {}
        self.queue: deque[Channel] = deque()
        self.idle: set[_Executor] = set()
        self.turn = threading.Condition()
        self.alone: _Executor | None = None
        self.members = [_Executor(self) for _ in range(count)]
        for executor in self.members:
            threading.Thread(target=executor.run, name="executor", daemon=True).start()

    def add(self, channel: Channel) -> None:
        self.channels[channel.descriptor] = channel
        self.epoll.register(channel.descriptor, _ON_DOORBELL)

    def longest_run_seconds(self) -> float:
        starts = [start for executor in self.members if (start := executor.running_since)]
        return monotonic() - min(starts) if starts else 0.0

    def park(self, channel: Channel) -> None:
        if channel.closing:
            self.epoll.unregister(channel.descriptor)
            del self.channels[channel.descriptor]
            channel.close()
        else:
            self.epoll.modify(channel.descriptor, _ON_DOORBELL)

    def unpark(self, timeout: float) -> Channel | None:
        """A parked channel that has a call, if the next event is one."""
        for descriptor, _ in self.epoll.poll(timeout, 1):
            channel = self.channels[descriptor]
            if channel.answer_doorbell():
                return channel
            self.park(channel)
        return None

    def disband_queue(self) -> None:
        """Moves the queue to the epoll, which is all that an idle executor watches."""
        while self.queue:
            try:
                channel = self.queue.popleft()
            except IndexError:
                return
            if channel.has_call_or_sleeps():
                self.epoll.modify(channel.descriptor, _AT_ONCE)
            else:
                self.park(channel)


class _Executor:
    __slots__ = ("_look_at", "_pool", "running_since")

    def __init__(self, pool: Executors) -> None:
        self._pool = pool
        self._look_at = 0.0
        self.running_since = 0.0

    def run(self) -> None:
        pool, admit = self._pool, self._admit
        while True:
            pool.idle.add(self)
            pool.disband_queue()
            channel = pool.unpark(-1)
            pool.idle.remove(self)
            while channel:
                channel.serve(admit)
                self.running_since = 0.0
                if pool.alone:
                    self._pass_turn()
                if channel.closing:
                    pool.park(channel)
                    channel = self._next_in_queue()
                elif not pool.idle:
                    pool.queue.append(channel)
                    channel = self._next_in_queue()
                elif not channel.await_call():
                    pool.park(channel)
                    channel = None

    def _next_in_queue(self) -> Channel | None:
        pool, queue, found = self._pool, self._pool.queue, None
        if (now := monotonic()) > self._look_at:
            self._look_at = now + _LOOK_AT_PARKED_SECONDS
            found = pool.unpark(0)
        while not found:
            try:
                channel = queue.popleft()
            except IndexError:
                return None
            if channel.has_call_or_sleeps() if queue else channel.await_call():
                found = channel
            else:
                pool.park(channel)
        if pool.idle:
            pool.disband_queue()
        return found

    def _admit(self, mode: int) -> None:
        """Holds a call back while another runs alone, and one that runs alone until it is."""
        pool = self._pool
        self.running_since = monotonic()  # Before the check, so that a later RUN_ALONE waits.
        if pool.alone or mode == RUN_ALONE:
            with pool.turn:
                self.running_since = 0.0
                pool.turn.notify_all()
                pool.turn.wait_for(lambda: not pool.alone)
                if mode == RUN_ALONE:
                    pool.alone = self
                    pool.turn.wait_for(lambda: not any(e.running_since for e in pool.members))
                self.running_since = monotonic()

    def _pass_turn(self) -> None:
        pool = self._pool
        with pool.turn:
            if pool.alone is self:
                pool.alone = None
            pool.turn.notify_all()
