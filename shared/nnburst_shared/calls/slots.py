"""The life of a call slot, and which slot a call gets.

A call slot is a burst with its pools. It carries one call at a time. When a call fails, times out
or is cancelled, the worker may still be using the pools. So the slot is ABANDONED, and nothing
writes to its pools or starts a run until the worker has let go of them. The slot is kept, because
opening a burst takes longer than many callers allow for a whole call.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum, auto
from typing import Generic, TypeVar

from ..contract.errors import BusyError, ClosedError
from ..system.weak_bag import WeakBag


class SlotState(IntEnum):
    IDLE = auto()
    RUNNING = auto()
    ABANDONED = auto()
    RECLAIMING = auto()
    """A new call has the slot, and waits for the worker to let go of the last one."""
    CLOSED = auto()


class SlotEvent(IntEnum):
    START = auto()
    FINISH = auto()
    GIVE_UP = auto()
    WORKER_LET_GO = auto()
    CLOSE = auto()


IDLE, RUNNING, ABANDONED, RECLAIMING, CLOSED = SlotState
START, FINISH, GIVE_UP, WORKER_LET_GO, CLOSE = SlotEvent

# Another thread may close a slot during a call, so a call can also end on a CLOSED slot.
TRANSITIONS = {
    START: {IDLE: RUNNING, ABANDONED: RECLAIMING},
    FINISH: {RUNNING: IDLE, CLOSED: CLOSED},
    GIVE_UP: {RUNNING: ABANDONED, RECLAIMING: ABANDONED, CLOSED: CLOSED},
    WORKER_LET_GO: {ABANDONED: IDLE, RECLAIMING: RUNNING},
    CLOSE: dict.fromkeys(SlotState, CLOSED),
}
MOST_IDLE_SLOTS = 64


class BaseCallSlot(ABC):
    def __init__(self) -> None:
        self.state = IDLE
        self.closed_reason = "the call is closed"

    def move(self, event: SlotEvent) -> SlotState:
        """Returns the new state. An illegal move raises, and changes nothing."""
        try:
            # No function is called in this statement, so threads and Ctrl-C cannot split it.
            self.state = state = TRANSITIONS[event][self.state]
        except KeyError:
            if self.state is CLOSED:
                raise ClosedError(self.closed_reason) from None
            raise BusyError("the call is already running; wait for it, or bind another") from None
        return state

    @property
    @abstractmethod
    def is_released(self) -> bool:
        """Whether the worker has let go of the slot's last call. It never waits."""

    @property
    @abstractmethod
    def is_opening(self) -> bool:
        """Whether the slot's burst is still being opened, for a call that has stopped waiting."""

    @abstractmethod
    def close(self) -> None: ...


_Slot = TypeVar("_Slot", bound=BaseCallSlot)


class CallSlots(Generic[_Slot]):
    """The slots of one model. It keeps as many as it has had callers at once.

    While the worker holds an abandoned slot, a new one takes its place, up to `most` in all. It
    takes no lock, which Ctrl-C or fork() could leave held: only one thread can remove a list item.
    """

    def __init__(self, most: int) -> None:
        self.idle: deque[_Slot] = deque()
        self.abandoned: list[_Slot] = []
        self._most = most
        self._most_callers = 0
        self._all: WeakBag[_Slot] = WeakBag()

    def take(self, create: Callable[[], _Slot]) -> _Slot:
        """Returns an IDLE slot, or else the ABANDONED one that is most worth waiting for."""
        with suppress(IndexError):
            return self.idle.pop()
        count = self._count()
        self._most_callers = max(self._most_callers, count - len(self.abandoned) + 1)
        slot = (
            self._take_abandoned(lambda slot: slot.is_released)
            or self._take_abandoned(lambda slot: slot.is_opening)
            or self._take_abandoned(lambda slot: count >= self._most)
            or create()
        )
        self._all.add(slot)
        return slot

    def give_back(self, slot: _Slot) -> None:
        if slot.state is ABANDONED:
            self.abandoned.append(slot)
        elif slot.state is IDLE and len(self.idle) < MOST_IDLE_SLOTS:
            self.idle.append(slot)
            while self.abandoned and self._count() > self._most_callers:
                if surplus := self._take_abandoned(lambda slot: True):
                    surplus.close()
        else:
            slot.close()

    def close_unused(self, is_stale: Callable[[_Slot], bool]) -> None:
        for unused in self.idle, self.abandoned:
            for slot in filter(is_stale, unused.copy()):
                with suppress(ValueError, IndexError):  # A caller has taken it meanwhile.
                    unused.remove(slot)
                    slot.close()

    def _count(self) -> int:
        return sum(slot.state is not CLOSED for slot in self._all)

    def _take_abandoned(self, is_suitable: Callable[[_Slot], bool]) -> _Slot | None:
        for slot in filter(is_suitable, self.abandoned.copy()):
            with suppress(ValueError):
                self.abandoned.remove(slot)
                return slot
        return None
