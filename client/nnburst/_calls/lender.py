"""Lends a workspace to each thread or task that calls a model or a shared object."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from nnburst_shared.calls.workspaces import ABANDONED, MOST_IDLE, Workspaces
from nnburst_shared.system import forking

from .async_limiter import AsyncLimiter
from .pending_call import make_ready
from .resilient_model import ResilientPreparedModel
from .workspace import Workspace

if TYPE_CHECKING:
    from asyncio import Semaphore

_CALLS_AT_ONCE = 16
_Workspace = TypeVar("_Workspace", bound=Workspace)


def calls_at_once(max_batch: int) -> int:
    return min(max(_CALLS_AT_ONCE, max_batch), MOST_IDLE)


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

    async def lend_async(self, deadline: int | None) -> tuple[_Workspace, "Semaphore"]:
        """Also returns the task's turn, which goes back with the workspace."""
        turn = await self._limiter.enter(deadline)
        workspace = self.take(self.create)
        try:
            await make_ready(workspace, deadline)
        except BaseException:
            self.give_back(workspace, turn)
            raise
        return workspace, turn

    def give_back(self, workspace: _Workspace, turn: "Semaphore | None" = None) -> None:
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
