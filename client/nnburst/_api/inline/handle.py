"""What stands behind the proxy of an inline object."""

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import ClosedError, InvalidArgumentError
from nnburst_shared.objects import hosting
from nnburst_shared.objects.messages import NO_BATCH, BatchKey, Reader
from nnburst_shared.system.clock import deadline_after

from ..._calls.lender import AsyncLimiter
from ..._calls.message_workspace import Reply, current_reader
from ..._calls.object_caller import ObjectCaller, Operation
from ..object_handle import ObjectHandle
from . import copies
from .hosted import Caller, InlineObject


class InlineCaller(ObjectCaller):
    def __init__(self, hosted: InlineObject) -> None:
        self.hosted: InlineObject | None = hosted
        self.readers: dict[int, Reader] = {}
        self.calls: weakref.WeakSet[Caller] = weakref.WeakSet()

    @property
    def open_object(self) -> InlineObject:
        if not self.hosted:
            raise ClosedError("the object has been released")
        return self.hosted

    def call(self, operation: Operation, deadline: int | None, batch: BatchKey = NO_BATCH) -> Reply:
        return self._prepare(operation, deadline)[1]()

    async def call_async(
        self,
        operation: Operation,
        deadline: int | None,
        limiter: AsyncLimiter,
        batch: BatchKey = NO_BATCH,
    ) -> Reply:
        """In a thread of its own, since a pool's threads might all be waiting for their turns."""
        semaphore, done = await limiter.enter(deadline), Future[Reply]()
        try:
            caller, answer = self._prepare(operation, deadline)
            arguments = _settle, done, answer
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=arguments, name="nnburst", daemon=True).start()
            try:
                return await asyncio.wrap_future(done)
            except asyncio.CancelledError:
                caller.is_cancelled = True
                raise
        finally:
            semaphore.release()

    def drop(self, number: int, is_urgent: bool = True) -> None:
        self.readers.pop(number, None)
        if hosted := self.hosted:
            hosted.drop(number)

    def _prepare(
        self, operation: Operation, deadline: int | None
    ) -> tuple[Caller, Callable[[], Reply]]:
        hosted, (kind, address, name, *arguments) = self.open_object, operation
        if getattr(outer := hosting.callers.get(None), "of", 0) == id(hosted) and outer.is_running:
            raise InvalidArgumentError(
                "the object has used a proxy of itself, and would wait for itself; use `self`"
            )
        try:
            args, kwargs = copies.dump(arguments, {})(self._as_argument)
        except Exception as error:
            message = f"the arguments of {name} cannot be pickled: {error}"
            raise InvalidArgumentError(message) from None
        self.calls.add(caller := Caller(hosted, current_reader(), deadline))
        return caller, lambda: hosted.answer((kind, address, name, args, kwargs), caller)

    def _as_argument(self, kept: Any) -> Any:
        """A proxy of this very object arrives as the real thing."""
        if not hasattr(type(kept), "__nnburst_reduce_for__"):
            return kept
        target = kept.__nnburst_target__
        is_own = getattr(target.handle.callers[0], "hosted", None) is self.hosted
        return self.open_object.find(target.address) if is_own else kept


class InlineHandle(ObjectHandle):
    def __init__(
        self,
        hosted: InlineObject,
        timeout: float | None,
        call_timeout: float | None,
        reduce: Callable[[InlineObject], tuple[Any, ...]],
    ) -> None:
        self.facts, self.timeout, self.call_timeout = {}, timeout, call_timeout
        self.callers = [caller := InlineCaller(hosted)]
        self.only_caller, self.for_readers = None, AsyncLimiter(limits.STREAMS_PER_CLIENT)
        self.parts = weakref.WeakValueDictionary()
        self._caller, self._label, self._reduce = caller, hosted.label, reduce
        self._in_any_order, self._in_order = self.for_readers, AsyncLimiter(1)
        self._is_named = False
        self.on_close: Callable[[], None] = lambda: None
        hosted.clients.add(self)

    @property
    def label(self) -> str:
        return self._label

    @property
    def is_closed(self) -> bool:
        return not self._caller.hosted

    def build(self) -> None:
        hosted = self._caller.open_object
        hosted.build(Caller(hosted, current_reader(), deadline_after(self.timeout)))
        self.facts = hosted.facts

    def call(self, operation: Operation, caller: ObjectCaller | None) -> tuple[ObjectCaller, Reply]:
        return self._caller, self._caller.call(operation, self.deadline())

    async def call_async(
        self, operation: Operation, caller: ObjectCaller | None
    ) -> tuple[ObjectCaller, Reply]:
        limiter = self._limiter_for(operation, self._caller)
        return self._caller, await self._caller.call_async(operation, self.deadline(), limiter)

    def reduce(self) -> tuple[Any, ...]:
        return self._reduce(self._caller.open_object)

    def close(self) -> None:
        for number in list(self._caller.readers):
            self._caller.drop(number)
        for caller in self._caller.calls:
            caller.is_cancelled = True
        self.on_close()
        if hosted := self._caller.hosted:
            hosted.clients.discard(self)
        self._caller.hosted = None


def _settle(done: Future[Reply], answer: Callable[[], Reply]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            done.set_result(answer())
        except BaseException as error:
            done.set_exception(error)
