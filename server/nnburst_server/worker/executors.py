"""The threads that serve channels: one for each core, all waiting on one epoll."""

import select
import threading
from time import monotonic

from nnburst_shared.channel.mailbox import RUN_ALONE
from nnburst_shared.channel.polling import ASLEEP, CAUGHT, NO_RIVAL

from .channel import Channel

# One-shot, so that a channel belongs to the executor that got its event until that one arms it.
_ON_DOORBELL = select.EPOLLIN | select.EPOLLONESHOT
# A socket is writable at once, which puts its channel at the back of the queue.
_QUEUE_NOW = _ON_DOORBELL | select.EPOLLOUT


class Executors:
    def __init__(self, count: int) -> None:
        self.epoll = select.epoll()
        self.channels: dict[int, Channel] = {}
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


class _Executor:
    __slots__ = ("_pool", "running_since")

    def __init__(self, pool: Executors) -> None:
        self._pool = pool
        self.running_since = 0.0

    def run(self) -> None:
        pool = self._pool
        while True:
            pool.idle.add(self)
            [(descriptor, _)] = pool.epoll.poll(-1, 1)
            pool.idle.remove(self)
            self._attend(pool.channels[descriptor])

    def _attend(self, channel: Channel) -> None:
        """Serves a channel for as long as its calls follow closely and no other has to wait."""
        pool = self._pool
        admit, wait, queue = self._admit, channel.waiter.wait, pool.epoll.fileno()
        outcome = CAUGHT if channel.answer_doorbell() else ASLEEP
        while outcome == CAUGHT:
            sequence = channel.serve(admit)
            self.running_since = 0.0
            if pool.alone:
                self._pass_turn()
            if channel.closing:
                break
            outcome = wait(sequence, NO_RIVAL if pool.idle else queue)
        if channel.closing and outcome in (ASLEEP, CAUGHT):
            pool.epoll.unregister(channel.descriptor)
            del pool.channels[channel.descriptor]
            channel.close()
        else:
            pool.epoll.modify(channel.descriptor, _ON_DOORBELL if outcome == ASLEEP else _QUEUE_NOW)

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
