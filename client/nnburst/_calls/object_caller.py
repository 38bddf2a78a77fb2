"""Carries calls to one replica of a shared object, from any thread or task."""

import _thread
import threading
from contextlib import suppress
from typing import Any

from nnburst_shared.calls.slots import ABANDONED, IDLE, MOST_IDLE_SLOTS, CallSlots
from nnburst_shared.contract.errors import Error, StateLostError
from nnburst_shared.objects.messages import CALL, NOTHING
from nnburst_shared.system import forking
from nnburst_shared.system.weak_bag import WeakBag

from .async_limiter import AsyncLimiter
from .message_slot import NO_BATCH, MessageSlot
from .pending_call import PendingCall, make_ready
from .resilient_object import ResilientObject

_CALLS_AT_ONCE = 16

Reply = tuple[int, Any]


class ObjectCaller:
    def __init__(self, shared: ResilientObject) -> None:
        self.shared = shared
        self._at_once = min(max(_CALLS_AT_ONCE, shared.spec.engine["max_batch"]), MOST_IDLE_SLOTS)
        # A loop's calls on an object with state run in the order in which they were made.
        self._limiter = AsyncLimiter(1 if shared.is_stateful else self._at_once)
        self._slots: CallSlots[MessageSlot] = CallSlots(self._at_once)
        self._open_slots: WeakBag[MessageSlot] = WeakBag()
        self._dropped: list[int] = []
        """Streams for the worker to close. The next call takes them along."""
        forking.watch(self)

    def call(
        self,
        kind: int,
        name: object,
        args: Any,
        kwargs: Any,
        deadline: int | None,
        batch: tuple[int, bytes] = NO_BATCH,
    ) -> Reply:
        slots = self._slots
        dropped = tuple(self._dropped)
        try:
            slot = slots.idle.pop()
        except IndexError:
            slot = slots.take(self._new_slot)
        try:
            if slot.state is ABANDONED:
                slot.reclaim(deadline)
            placed = slot.write(kind, (name, args, kwargs, dropped), NO_BATCH if dropped else batch)
            slot.run(placed, deadline)
            if dropped:
                self._forget(dropped)
            return slot.read(placed)
        finally:
            slot.write_buffers = None
            if slot.state is IDLE and not slots.abandoned and len(slots.idle) < MOST_IDLE_SLOTS:
                slots.idle.append(slot)
            else:
                self._give_back(slot, kind)

    async def call_async(
        self,
        kind: int,
        name: object,
        args: Any,
        kwargs: Any,
        deadline: int | None,
        batch: tuple[int, bytes] = NO_BATCH,
    ) -> Reply:
        semaphore = await self._limiter.enter(deadline)
        slot = self._slots.take(self._new_slot)
        try:
            await make_ready(slot, deadline)
            dropped = tuple(self._dropped)
            placed = slot.write(kind, (name, args, kwargs, dropped), NO_BATCH if dropped else batch)
            await PendingCall(slot, placed, deadline).wait_on_loop()
            self._forget(dropped)
            return slot.read(placed)
        finally:
            slot.write_buffers = None
            semaphore.release()
            self._give_back(slot, kind)

    def drop_stream(self, number: int) -> None:
        """A finaliser calls this, inside any other call. So it neither waits nor takes a lock."""
        self._dropped.append(number)
        is_exiting = not threading.main_thread().is_alive()  # That closes all streams anyway.
        if not self.shared.closed and not is_exiting:
            with suppress(RuntimeError):  # Without a thread, the next call closes it.
                _thread.start_new_thread(self._send_dropped, (number,))

    def close(self) -> None:
        self.shared.close()
        for slot in self._open_slots:
            slot.close("the object has been released")
        self._after_fork()

    def _after_fork(self) -> None:
        self._slots, self._dropped = CallSlots(self._at_once), []

    def _new_slot(self) -> MessageSlot:
        self._open_slots.add(slot := MessageSlot(self.shared))
        return slot

    def _give_back(self, slot: MessageSlot, kind: int) -> None:
        if slot.state is ABANDONED and kind == CALL and slot.number not in self._dropped:
            self._dropped.append(slot.number)  # It may have opened a stream that nobody reads.
        self._slots.give_back(slot)

    def _forget(self, dropped: tuple[int, ...]) -> None:
        for number in dropped:
            with suppress(ValueError):
                self._dropped.remove(number)

    def _send_dropped(self, number: int) -> None:
        try:
            if number in self._dropped:
                self.call(NOTHING, "", (), {}, None)
        except StateLostError:
            self.shared.report_loss_again()
        except (Error, OSError):
            pass  # The streams have gone with their worker, or with this process's connection.
