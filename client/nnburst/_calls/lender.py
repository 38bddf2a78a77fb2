"""Lends a workspace to each thread or task that calls a model or a shared object."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from nnburst_shared.calls.workspaces import ABANDONED, MOST_IDLE, Workspaces
from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.system import forking
from nnburst_shared.system.clock import seconds_left

from .pending_call import make_ready
from .resilient_model import ResilientPreparedModel
from .workspace import Workspace

if TYPE_CHECKING:
    import asyncio

_CALLS_AT_ONCE = 16
_Workspace = TypeVar("_Workspace", bound=Workspace)


def calls_at_once(max_batch: int) -> int:
    return min(max(_CALLS_AT_ONCE, max_batch), MOST_IDLE)


class AsyncLimiter(threading.local):
    """Bounds the tasks that call at once. Each thread's loop needs a semaphore of its own."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._current: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    async def enter(self, deadline: int | None) -> "asyncio.Semaphore":
        """Admits tasks in the order of their arrival. The caller releases the semaphore."""
        import asyncio  # Slow to import, and loaded already if this runs.

        loop = asyncio.get_running_loop()
        if not self._current or self._current[0] is not loop:
            self._current = loop, asyncio.Semaphore(self._at_once)
        semaphore = self._current[1]
        if deadline is None or not semaphore.locked():
            await semaphore.acquire()
            return semaphore
        try:
            async with asyncio.timeout(seconds_left(deadline)):
                await semaphore.acquire()
        except TimeoutError:
            raise MissedDeadlineError("the deadline passed behind the loop's other calls") from None
        return semaphore


class Lender(Workspaces[_Workspace]):
    """To save two function calls, a repeated call takes from `idle` and returns there itself."""

    def __init__(
        self,
        model: ResilientPreparedModel,
        create: Callable[[], _Workspace],
        at_once: int,
        is_stateful: bool,
    ) -> None:
        super().__init__(at_once)
        self.create = create
        self._is_over_grpc = model.spec.transport == "grpc"
        # With state, a loop's calls run one at a time, in the order in which they were made.
        self._limiter = AsyncLimiter(1 if is_stateful else at_once)
        model.dependants.add(self)
        forking.watch(self)

    def lend(self, deadline: int | None) -> _Workspace:
        """Returns one that is IDLE."""
        workspace = self.take(self.create)
        try:
            if workspace.state is ABANDONED:
                workspace.reclaim(deadline)
        except BaseException:
            self.give_back(workspace)
            raise
        return workspace

    async def lend_async(
        self, deadline: int | None, limiter: AsyncLimiter | None = None
    ) -> tuple[_Workspace, "asyncio.Semaphore"]:
        """Also returns the task's turn, which goes back with the workspace."""
        turn = await (limiter or self._limiter).enter(deadline)
        workspace = self.take(self.create)
        try:
            await make_ready(workspace, deadline)
        except BaseException:
            self.give_back(workspace, turn)
            raise
        return workspace, turn

    def give_back(self, workspace: _Workspace, turn: "asyncio.Semaphore | None" = None) -> None:
        if turn:
            turn.release()
        # Over gRPC only a call to the driver can tell when the worker has let go.
        if self._is_over_grpc and workspace.state is ABANDONED and not workspace.link.is_released:
            workspace.link.release_in_background()
        super().give_back(workspace)

    def close(self, reason: str = "") -> None:
        """Forgets its workspaces. Their model closes them, and so does fork()."""
        self.idle.clear()
        self.abandoned.clear()
        self._most_callers = 0

    _after_fork = close
