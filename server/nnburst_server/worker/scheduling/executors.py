"""The threads that serve the channels of models that do not batch: one for each core.

A channel is in one of three places. It is with an executor, which serves it and may poll it. It is
among the idle channels. Or it is in the queue, where its next call needs no doorbell. An executor
that goes idle watches only the idle channels, so it first empties the queue into them.

Calls that take only microseconds all go to one executor, since two would spend their time passing
the GIL. The others stand by in case that executor is held up.
"""

import threading
from collections import deque
from time import monotonic

from ..channel import Channel
from .exclusive_run_gate import ExclusiveRunGate, GateHandle
from .idle_channels import IdleChannels

_LOOK_AT_IDLE_SECONDS = 0.0005
_QUICK_SECONDS = 25e-6
_STAND_BY_SECONDS = 0.002
# With more clients than cores, waking one costs as much as twenty quick calls. So a client that
# calls again within _EAGER_SECONDS keeps the executor for a slice, as it would keep a core.
_SLICE_SECONDS = _EAGER_SECONDS = 0.001


class Executors:
    def __init__(self, count: int, gate: ExclusiveRunGate) -> None:
        self.idle_channels = IdleChannels()
        self._count = count
        self._queue: deque[Channel] = deque()
        self._idle: set[GateHandle] = set()
        self._look_at = 0.0
        self._quick_role = threading.Lock()
        self._quick_executor: GateHandle | None = None
        for _ in range(count):
            threading.Thread(target=self._run, args=[GateHandle(gate)], daemon=True).start()

    def _run(self, handle: GateHandle) -> None:
        while True:
            self._idle.add(handle)
            self._empty_queue()
            found = self.idle_channels.wait_for_calls(-1, 1)
            self._idle.remove(handle)
            if found:
                self._serve(found.pop(), handle)
            if self._quick_executor is handle:
                self._give_up_quick_calls()

    def _serve(self, channel: Channel | None, handle: GateHandle) -> None:
        """Serves this channel and the queued ones, for as long as calls follow closely."""
        gate, queue, slice_end = handle.gate, self._queue, 0.0
        while channel:
            is_quick = channel.least_seconds < _QUICK_SECONDS
            if is_quick is not (self._quick_executor is handle) and not self._change_role(
                channel, handle
            ):
                return
            if channel.higher_priority and channel.gives_way():
                self.idle_channels.requeue(channel)
                return
            call = channel.take(handle)
            began = handle.running_since
            if call:
                slot, request, deadline, mode = call
                channel.answer(slot, request, deadline, mode, began)
            handle.running_since = 0.0
            if gate.owner:
                handle.end()
            if channel.closing:
                self.idle_channels.watch(channel)
            elif self._idle and not queue:
                if channel.await_call():
                    continue
                self.idle_channels.watch(channel)
            elif is_quick and began < slice_end and channel.pause_seconds < _EAGER_SECONDS:
                if channel.await_call_until(slice_end):
                    continue
                self.idle_channels.watch(channel)
            else:
                queue.append(channel)
            channel = self._next_in_queue(handle)
            slice_end = monotonic() + _SLICE_SECONDS if len(queue) >= self._count - 1 else 0.0

    def _change_role(self, channel: Channel, handle: GateHandle) -> bool:
        """Makes this executor the one for quick calls, or ends that.

        Returns False if it has left the call to the executor that has that role.
        """
        if self._quick_executor is handle:
            self._give_up_quick_calls()
        elif self._quick_role.acquire(blocking=False):
            self._quick_executor = handle
        elif (current := self._quick_executor) and not current.is_held_up():
            self._queue.append(channel)
            # The more that stand by, the less often each looks.
            pause = _STAND_BY_SECONDS * max(1, self._count - len(self._idle) - 1)
            while self._quick_executor is current and not current.is_held_up():
                if self._quick_role.acquire(timeout=pause):
                    self._quick_role.release()
            return False
        return True

    def _give_up_quick_calls(self) -> None:
        self._quick_executor = None
        self._quick_role.release()
        if self._idle:
            self._empty_queue()

    def _next_in_queue(self, handle: GateHandle) -> Channel | None:
        queue, found = self._queue, []
        if not self._idle and (now := monotonic()) > self._look_at:
            self._look_at = now + _LOOK_AT_IDLE_SECONDS
            found = self.idle_channels.wait_for_calls(0, 1)
        while not found:
            try:
                channel = queue.popleft()
            except IndexError:
                return None
            is_worth_polling = not queue and channel.pause_seconds < _EAGER_SECONDS
            if channel.await_call() if is_worth_polling else channel.has_call_or_sleeps():
                found.append(channel)
            else:
                self.idle_channels.watch(channel)
        if self._idle and self._quick_executor is not handle:
            self._empty_queue()
        return found[0]

    def _empty_queue(self) -> None:
        while self._queue:
            try:
                channel = self._queue.popleft()
            except IndexError:
                return
            self.idle_channels.hand_back(channel)
