"""The threads that serve the channels of models that do not batch: one for each core.

A channel is in one of three places. It is with an executor, which serves it and may poll it. It is
parked. Or, only while every executor is busy, it is in the queue, where its next call needs no
doorbell and costs the worker no system call.
"""

import threading
from collections import deque
from time import monotonic

from .channel import Channel
from .parking import Parking
from .turns import Turn, Turns

_LOOK_AT_PARKED_SECONDS = 0.0005


class Executors:
    def __init__(self, count: int, turns: Turns) -> None:
        self.parking = Parking()
        self._queue: deque[Channel] = deque()
        self._idle: set[Turn] = set()
        self._look_at = 0.0
        for _ in range(count):
            threading.Thread(target=self._run, args=[Turn(turns)], daemon=True).start()

    def _run(self, turn: Turn) -> None:
        while True:
            self._idle.add(turn)
            self._disband_queue()
            found = self.parking.unpark(-1, 1)
            self._idle.remove(turn)
            if found:
                self._serve(found.pop(), turn)

    def _serve(self, channel: Channel | None, turn: Turn) -> None:
        """For as long as calls follow closely."""
        begin = turn.begin
        while channel:
            if channel.betters and channel.gives_way():
                self.parking.requeue(channel)
                return
            if call := channel.take(begin):
                slot, request, deadline, mode = call
                channel.answer(slot, request, deadline, mode, turn.running_since)
            turn.end()
            if channel.closing:
                self.parking.park(channel)
                channel = self._next_in_queue()
            elif not self._idle:
                self._queue.append(channel)
                channel = self._next_in_queue()
            elif not channel.await_call():
                self.parking.park(channel)
                channel = None

    def _next_in_queue(self) -> Channel | None:
        queue, found = self._queue, []
        if (now := monotonic()) > self._look_at:
            self._look_at = now + _LOOK_AT_PARKED_SECONDS
            found = self.parking.unpark(0, 1)
        while not found:
            try:
                channel = queue.popleft()
            except IndexError:
                return None
            if channel.has_call_or_sleeps() if queue else channel.await_call():
                found.append(channel)
            else:
                self.parking.park(channel)
        if self._idle:
            self._disband_queue()
        return found[0]

    def _disband_queue(self) -> None:
        """An idle executor watches only the parked channels."""
        while self._queue:
            try:
                channel = self._queue.popleft()
            except IndexError:
                return
            self.parking.hand_back(channel)
