"""The life of a workspace, and which workspace a call gets.

A workspace is a burst with its pools. It carries one call at a time. When a call fails, times out
or is cancelled, the worker may still be using the pools. So the workspace is ABANDONED, and nothing
writes to its pools or starts a run until the worker has let go of them. It is kept, because opening
a burst takes longer than many callers allow for a whole call.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum, auto
from typing import Any, Generic, TypeVar

from ..contract.errors import BusyError, ClosedError
from ..system.weak_bag import WeakBag
from .burst_link import AnyBurst, BurstLink


class WorkspaceState(IntEnum):
    IDLE = auto()
    RUNNING = auto()
    ABANDONED = auto()
    RECLAIMING = auto()
    """A new call has the workspace, and waits for the worker to let go of the last one."""
    CLOSED = auto()


class WorkspaceEvent(IntEnum):
    START = auto()
    FINISH = auto()
    GIVE_UP = auto()
    WORKER_LET_GO = auto()
    CLOSE = auto()


IDLE, RUNNING, ABANDONED, RECLAIMING, CLOSED = WorkspaceState
START, FINISH, GIVE_UP, WORKER_LET_GO, CLOSE = WorkspaceEvent

# Another thread may close a workspace during a call, so a call can also end on a CLOSED one.
TRANSITIONS = {
    START: {IDLE: RUNNING, ABANDONED: RECLAIMING},
    FINISH: {RUNNING: IDLE, CLOSED: CLOSED},
    GIVE_UP: {RUNNING: ABANDONED, RECLAIMING: ABANDONED, CLOSED: CLOSED},
    WORKER_LET_GO: {ABANDONED: IDLE, RECLAIMING: RUNNING},
    CLOSE: dict.fromkeys(WorkspaceState, CLOSED),
}
MOST_IDLE = 64


class BaseWorkspace(Generic[AnyBurst]):
    def __init__(self) -> None:
        self.state = IDLE
        self.link: BurstLink[AnyBurst] = BurstLink()
        self.closed_reason = "the call is closed"

    def move(self, event: WorkspaceEvent) -> WorkspaceState:
        """Returns the new state. An illegal move raises, and changes nothing."""
        try:
            # No function is called in this statement, so threads and Ctrl-C cannot split it.
            self.state = state = TRANSITIONS[event][self.state]
        except KeyError:
            if self.state is CLOSED:
                raise ClosedError(self.closed_reason) from None
            raise BusyError("the call is already running; wait for it, or bind another") from None
        return state

    def reclaim(self, deadline: int | None) -> None:
        """Waits until an ABANDONED workspace is IDLE again."""
        self.link.wait_until_released(deadline)
        self.move(WORKER_LET_GO)

    def close(self) -> None:
        self.move(CLOSE)
        self.link.close()


_Workspace = TypeVar("_Workspace", bound=BaseWorkspace[Any])


class Workspaces(Generic[_Workspace]):
    """The workspaces of one model. It keeps as many as it has had callers at once.

    While the worker holds an abandoned one, a new one takes its place, up to `most` in all. It
    takes no lock, which Ctrl-C or fork() could leave held: only one thread can remove a list item.
    """

    def __init__(self, most: int) -> None:
        self.idle: deque[_Workspace] = deque()
        self.abandoned: list[_Workspace] = []
        self._most = most
        self._most_callers = 0
        self._all: WeakBag[_Workspace] = WeakBag()

    def take(self, create: Callable[[], _Workspace]) -> _Workspace:
        """Returns an IDLE workspace, or else the ABANDONED one that is most worth waiting for."""
        with suppress(IndexError):
            return self.idle.pop()
        count = self._count()
        self._most_callers = max(self._most_callers, count - len(self.abandoned) + 1)
        workspace = (
            self._take_abandoned(lambda workspace: workspace.link.is_released)
            or self._take_abandoned(lambda workspace: not workspace.link.burst)  # Still opening.
            or self._take_abandoned(lambda workspace: count >= self._most)
            or create()
        )
        self._all.add(workspace)
        return workspace

    def give_back(self, workspace: _Workspace) -> None:
        if workspace.state is ABANDONED:
            self.abandoned.append(workspace)
        elif workspace.state is IDLE and len(self.idle) < MOST_IDLE:
            self.idle.append(workspace)
            while self.abandoned and self._count() > self._most_callers:
                if surplus := self._take_abandoned(lambda workspace: True):
                    surplus.close()
        else:
            workspace.close()

    def close_unused(self, is_stale: Callable[[_Workspace], bool]) -> None:
        for unused in self.idle, self.abandoned:
            for workspace in filter(is_stale, unused.copy()):
                with suppress(ValueError, IndexError):  # A caller has taken it meanwhile.
                    unused.remove(workspace)
                    workspace.close()

    def _count(self) -> int:
        return sum(workspace.state is not CLOSED for workspace in self._all)

    def _take_abandoned(self, is_suitable: Callable[[_Workspace], bool]) -> _Workspace | None:
        for workspace in filter(is_suitable, self.abandoned.copy()):
            with suppress(ValueError):
                self.abandoned.remove(workspace)
                return workspace
        return None
