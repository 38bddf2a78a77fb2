"""The threads that serve the channels of models that do not batch: one for each core.

A channel is in one of three places. It is with an executor, which serves it and may poll it. It is
parked. Or it is in the queue, where its next call needs no doorbell and costs the worker no system
call. An idle executor watches only the parked channels, so the queue is never left to one.

Calls that take only microseconds go to one executor, the soloist, since two would spend their time
passing the GIL. Others stand by in case it is held up.
"""

import threading
from collections import deque
from time import monotonic

from ..channel import Channel
from .exclusive_run_gate import ExclusiveRunGate, GateHandle
from .idle_channels import IdleChannels

_LOOK_AT_PARKED_SECONDS = 0.0005
_QUICK_SECONDS = 25e-6
_STAND_BY_SECONDS = 0.002
# With more clients than cores, waking one costs as much as twenty quick calls. So a client that
# calls again within _EAGER_SECONDS keeps the soloist for a slice, as it would keep a core.
_SLICE_SECONDS = _EAGER_SECONDS = 0.001


class Executors:
    def __init__(self, count: int, gate: ExclusiveRunGate) -> None:
        self.idle_channels = IdleChannels()
        self._count = count
        self._queue: deque[Channel] = deque()
        self._idle: set[GateHandle] = set()
        self._look_at = 0.0
        self._solo = threading.Lock()
        self._soloist: GateHandle | None = None
        for _ in range(count):
            threading.Thread(target=self._run, args=[GateHandle(gate)], daemon=True).start()

    def _run(self, handle: GateHandle) -> None:
        while True:
            self._idle.add(handle)
            self._disband_queue()
            found = self.idle_channels.unpark(-1, 1)
            self._idle.remove(handle)
            if found:
                self._serve(found.pop(), handle)
            if self._soloist is handle:
                self._end_solo()

    def _serve(self, channel: Channel | None, handle: GateHandle) -> None:
        """For as long as calls follow closely."""
        begin, queue, slice_end = handle.begin, self._queue, 0.0
        while channel:
            is_quick = channel.least_seconds < _QUICK_SECONDS
            if is_quick is not (self._soloist is handle) and not self._change_role(channel, handle):
                return
            if channel.higher_priority and channel.gives_way():
                self.idle_channels.requeue(channel)
                return
            call = channel.take(begin)
            began = handle.running_since
            if call:
                slot, request, deadline, mode = call
                channel.answer(slot, request, deadline, mode, began)
            handle.end()
            if channel.closing:
                self.idle_channels.park(channel)
            elif self._idle and not queue:
                if channel.await_call():
                    continue
                self.idle_channels.park(channel)
            elif is_quick and began < slice_end and channel.pause_seconds < _EAGER_SECONDS:
                if channel.await_call_until(slice_end):
                    continue
                self.idle_channels.park(channel)
            else:
                queue.append(channel)
            channel = self._next_in_queue(handle)
            slice_end = monotonic() + _SLICE_SECONDS if len(queue) >= self._count - 1 else 0.0

    def _change_role(self, channel: Channel, handle: GateHandle) -> bool:
        """Ends this executor's solo, or begins one. False: it has left the call to the soloist."""
        if self._soloist is handle:
            self._end_solo()
        elif self._solo.acquire(blocking=False):
            self._soloist = handle
        elif (soloist := self._soloist) and not soloist.is_held_up():
            self._queue.append(channel)
            # The more that stand by, the less often each looks.
            pause = _STAND_BY_SECONDS * max(1, self._count - len(self._idle) - 1)
            while self._soloist is soloist and not soloist.is_held_up():
                if self._solo.acquire(timeout=pause):
                    self._solo.release()
            return False
        return True

    def _end_solo(self) -> None:
        self._soloist = None
        self._solo.release()
        if self._idle:
            self._disband_queue()

    def _next_in_queue(self, handle: GateHandle) -> Channel | None:
        queue, found = self._queue, []
        if not self._idle and (now := monotonic()) > self._look_at:
            self._look_at = now + _LOOK_AT_PARKED_SECONDS
            found = self.idle_channels.unpark(0, 1)
        while not found:
            try:
                channel = queue.popleft()
            except IndexError:
                return None
            is_worth_polling = not queue and channel.pause_seconds < _EAGER_SECONDS
            if channel.await_call() if is_worth_polling else channel.has_call_or_sleeps():
                found.append(channel)
            else:
                self.idle_channels.park(channel)
        if self._idle and self._soloist is not handle:
            self._disband_queue()
        return found[0]

    def _disband_queue(self) -> None:
        while self._queue:
            try:
                channel = self._queue.popleft()
            except IndexError:
                return
            self.idle_channels.hand_back(channel)
