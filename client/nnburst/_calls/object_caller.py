"""Carries calls to one replica of a shared object, from any thread or task."""

import _thread
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from nnburst_shared.calls.workspaces import ABANDONED, IDLE, MOST_IDLE
from nnburst_shared.contract.errors import Error, StateLostError
from nnburst_shared.objects.messages import (
    NO_BATCH,
    NOTHING,
    Address,
    BatchKey,
    Reader,
    is_same_reader,
)
from nnburst_shared.objects.modes import current_modes
from nnburst_shared.system import forking

from .lender import AsyncLimiter, Lender, calls_at_once
from .message_workspace import MessageWorkspace, Reply, current_reader
from .pending_call import PendingCall
from .resilient_object import ResilientObject

Operation = tuple[int, Address | None, str, Any, Any]
"""A call's kind, target, name, args and kwargs."""


class ObjectCaller:
    def __init__(self, shared: ResilientObject) -> None:
        self.shared, self._directory = shared, shared.directory
        at_once = calls_at_once(shared.spec.engine.get("max_batch", 1))
        self._lender = Lender(shared, partial(MessageWorkspace, shared), at_once, False)
        self._after_fork()
        forking.watch(self)

    def call(self, operation: Operation, deadline: int | None, batch: BatchKey = NO_BATCH) -> Reply:
        lender, dropped = self._lender, self._dropped and tuple(self._dropped)
        kind, target, name, args, kwargs = operation
        modes = current_modes() if "torch" in sys.modules else None
        try:
            workspace = lender.idle.pop()
        except IndexError:
            workspace = lender.lend(deadline)
        try:
            call = [target, name, args, kwargs, dropped or None, modes, self._directory()]
            workspace.run(placed := workspace.write(kind, call, batch), deadline)
            if dropped:
                self._forget(dropped)
            return workspace.read(placed)
        finally:
            workspace.lent = None
            if workspace.state is IDLE and not lender.abandoned and len(lender.idle) < MOST_IDLE:
                lender.idle.append(workspace)
            else:
                self._give_back(workspace, kind, None)

    async def call_async(
        self,
        operation: Operation,
        deadline: int | None,
        limiter: AsyncLimiter,
        batch: BatchKey = NO_BATCH,
    ) -> Reply:
        kind, target, name, args, kwargs = operation
        modes = current_modes()
        workspace, turn = await self._lender.lend_async(deadline, limiter)
        try:
            dropped = tuple(self._dropped)
            call = [target, name, args, kwargs, dropped, modes, self._directory()]
            placed = workspace.write(kind, call, batch)
            await PendingCall(workspace, placed, deadline).wait_on_loop()
            self._forget(dropped)
            return workspace.read(placed)
        finally:
            workspace.lent = None
            self._give_back(workspace, kind, turn)

    @property
    def is_read_here(self) -> bool:
        """Whether this thread or task reads one of its streams."""
        if not self.readers:
            return False
        caller = current_reader()
        return any(is_same_reader(reader, caller) for reader in self.readers.copy().values())

    def drop(self, number: int, is_urgent: bool = True) -> None:
        """A finaliser calls this, inside any other call. So it never waits.

        The next call takes the number along. If it is urgent, a thread makes a call for that.
        """
        self._dropped.append(number)
        self.readers.pop(number, None)
        is_exiting = not threading.main_thread().is_alive()  # That drops everything anyway.
        if is_urgent and not (self.shared.closed or is_exiting) and self._sending.acquire(False):
            try:
                _thread.start_new_thread(self._send_dropped, ())
            except RuntimeError:
                self._sending.release()

    def _after_fork(self) -> None:
        self.readers: dict[int, Reader] = {}
        """Of the open streams, by their numbers."""
        self._dropped: list[int] = []
        self._sending = _thread.allocate_lock()

    def _give_back(self, workspace: MessageWorkspace, kind: int, turn: Any) -> None:
        number = workspace.number if workspace.state is ABANDONED and kind != NOTHING else 0
        self._lender.give_back(workspace, turn)
        if number:  # It may have opened a stream that nobody reads.
            self.drop(-number, is_urgent=False)

    def _forget(self, dropped: Any) -> None:
        for number in dropped:
            with suppress(ValueError):
                self._dropped.remove(number)

    def _send_dropped(self) -> None:
        while True:
            try:
                while self._dropped:
                    self.call((NOTHING, None, "", (), {}), None)
            except (Error, OSError) as error:  # They have gone with the worker or the connection.
                self._dropped.clear()
                if isinstance(error, StateLostError):
                    self.shared.report_loss()
            finally:
                self._sending.release()
            if not (self._dropped and self._sending.acquire(False)):
                return
