"""Carries calls to one replica of a shared object, from any thread or task."""

import _thread
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from nnburst_shared.calls.workspaces import ABANDONED, IDLE, MOST_IDLE
from nnburst_shared.contract.errors import Error, StateLostError
from nnburst_shared.objects.messages import CALL, NOTHING
from nnburst_shared.system import forking

from .lender import Lender, calls_at_once
from .message_workspace import NO_BATCH, MessageWorkspace
from .pending_call import PendingCall
from .resilient_object import ResilientObject

Reply = tuple[int, Any]


class ObjectCaller:
    def __init__(self, shared: ResilientObject) -> None:
        self.shared = shared
        at_once = calls_at_once(shared.spec.engine["max_batch"])
        create = partial(MessageWorkspace, shared)
        self._lender = Lender(shared, create, at_once, shared.is_stateful)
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
        lender, dropped = self._lender, tuple(self._dropped)
        try:
            workspace = lender.idle.pop()
        except IndexError:
            workspace = lender.lend(deadline)
        try:
            batch = NO_BATCH if dropped else batch
            placed = workspace.write(kind, (name, args, kwargs, dropped), batch)
            workspace.run(placed, deadline)
            if dropped:
                self._forget(dropped)
            return workspace.read(placed)
        finally:
            workspace.write_buffers = None
            if workspace.state is IDLE and not lender.abandoned and len(lender.idle) < MOST_IDLE:
                lender.idle.append(workspace)
            else:
                self._note_abandoned(workspace, kind)
                lender.give_back(workspace)

    async def call_async(
        self,
        kind: int,
        name: object,
        args: Any,
        kwargs: Any,
        deadline: int | None,
        batch: tuple[int, bytes] = NO_BATCH,
    ) -> Reply:
        workspace, turn = await self._lender.lend_async(deadline)
        try:
            dropped = tuple(self._dropped)
            batch = NO_BATCH if dropped else batch
            placed = workspace.write(kind, (name, args, kwargs, dropped), batch)
            await PendingCall(workspace, placed, deadline).wait_on_loop()
            self._forget(dropped)
            return workspace.read(placed)
        finally:
            workspace.write_buffers = None
            self._note_abandoned(workspace, kind)
            self._lender.give_back(workspace, turn)

    def drop_stream(self, number: int) -> None:
        """A finaliser calls this, inside any other call. So it neither waits nor takes a lock."""
        self._dropped.append(number)
        is_exiting = not threading.main_thread().is_alive()  # That closes all streams anyway.
        if not self.shared.closed and not is_exiting:
            with suppress(RuntimeError):  # Without a thread, the next call closes it.
                _thread.start_new_thread(self._send_dropped, (number,))

    def _after_fork(self) -> None:
        self._dropped = []

    def _note_abandoned(self, workspace: MessageWorkspace, kind: int) -> None:
        if workspace.state is ABANDONED and kind == CALL and workspace.number not in self._dropped:
            self._dropped.append(workspace.number)  # It may have opened a stream that nobody reads.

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
