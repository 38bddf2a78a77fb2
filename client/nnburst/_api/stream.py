"""The caller's end of a generator that runs in the worker."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from nnburst_shared.objects.devices import receiving
from nnburst_shared.objects.messages import ENDED, FAILED, RESUME, VALUE
from nnburst_shared.objects.tensors import destination
from nnburst_shared.system.finalizers import Finalizer

from .._calls.message_workspace import Reply, current_reader
from .._calls.object_caller import ObjectCaller, Operation
from .object_handle import ObjectHandle
from .replies import raise_failure


class Stream:
    """Read it with `for` or `async for`. Reading an item is one call."""

    def __init__(
        self,
        handle: ObjectHandle,
        caller: ObjectCaller,
        number: int,
        resolve: Callable[[Reply], Reply],
    ) -> None:
        """`resolve` makes the proxies that a reply refers to."""
        self._handle, self._caller = handle, caller
        self._number = number
        self._resolve = resolve
        self._kind_sent = destination.get()
        """By the call that has opened it."""
        self._drop = Finalizer(self, _drop, caller, number)
        caller.readers[number] = current_reader()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._resume("__next__")

    def send(self, value: Any) -> Any:
        return self._resume("send", value)

    def throw(self, error: BaseException | type[BaseException]) -> Any:
        if not self._drop.is_pending:
            raise error
        return self._resume("throw", error)

    def close(self) -> None:
        try:
            self._resume("close")
        except StopIteration:
            return

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await self._resume_async("__next__")

    async def asend(self, value: Any) -> Any:
        return await self._resume_async("send", value)

    async def athrow(self, error: BaseException | type[BaseException]) -> Any:
        return await self._resume_async("throw", error)

    async def aclose(self) -> None:
        try:
            await self._resume_async("close")
        except StopAsyncIteration:
            return

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle a stream of a shared object")

    def _resume(self, method: str, *args: Any) -> Any:
        if not self._drop.is_pending:
            raise StopIteration
        try:
            with receiving(self._kind_sent):
                reply = self._caller.call(self._operation(method, args), self._handle.deadline())
        except BaseException:
            self._drop()  # An item may have been lost, so the stream cannot go on.
            raise
        return reply[1] if reply[0] == VALUE else self._item(reply, StopIteration)

    async def _resume_async(self, method: str, *args: Any) -> Any:
        if not self._drop.is_pending:
            raise StopAsyncIteration
        handle, operation = self._handle, self._operation(method, args)
        try:
            with receiving(self._kind_sent):
                deadline = handle.deadline()
                reply = await self._caller.call_async(operation, deadline, handle.for_readers)
        except BaseException:
            self._drop()
            raise
        return self._item(reply, StopAsyncIteration)

    def _operation(self, method: str, args: tuple[Any, ...]) -> Operation:
        self._caller.readers[self._number] = current_reader()
        if method == "throw" and isinstance(args[0], type):
            args = (args[0](),)
        return RESUME, (self._number, None), method, args, {}

    def _item(self, reply: Reply, end: type[Exception]) -> Any:
        kind, value = self._resolve(reply)
        if kind == ENDED:
            self._caller.readers.pop(self._number, None)  # The worker has dropped it already.
        if kind in (ENDED, FAILED):
            self._drop()
        if kind == ENDED:
            raise end if value is None else end(value)
        return value if kind == VALUE else raise_failure(kind, value)


def _drop(caller: ObjectCaller, number: int) -> None:
    if number in caller.readers:
        caller.drop(number)
