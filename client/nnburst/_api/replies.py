"""Turns a shared object's reply into a value, a stream or an exception."""

import pickle
from typing import Any, NoReturn, Self

from nnburst_shared.contract import errors
from nnburst_shared.contract.errors import GeneralFailureError
from nnburst_shared.objects.messages import ENDED, FAILED, RESUME, STREAM, VALUE
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.finalizers import Finalizer

from .._calls.object_caller import ObjectCaller, Reply


class WorkerTraceback(Exception):
    """The cause of an exception that an object has raised, so that its traceback is printed too."""


def outcome(caller: ObjectCaller, reply: Reply, timeout: float | None) -> Any:
    kind, value = reply
    if kind == VALUE:
        return value
    return Stream(caller, value, timeout) if kind == STREAM else _raise(kind, value)


def _raise(kind: int, value: Any) -> NoReturn:
    if kind == FAILED:
        raise getattr(errors, value[0])(value[1])
    pickled, buffers, summary, text = value
    try:
        error = pickle.loads(pickled, buffers=buffers) if pickled else None
    except Exception as failure:
        error, summary = None, f"{summary} (this process cannot unpickle it: {failure!r})"
    if not isinstance(error, BaseException):
        error = GeneralFailureError(f"the object raised {summary}")
    try:
        raise error from WorkerTraceback(f"\n{text}")
    finally:
        del error  # Its traceback has this frame, and the cycle would keep the arguments.


class Stream:
    """A generator in the worker. It runs only when asked for an item, with `for` or `async for`."""

    def __init__(self, caller: ObjectCaller, number: int, timeout: float | None) -> None:
        self._caller = caller
        self._number = number
        self._timeout = timeout
        self._is_open = [True]
        self._drop = Finalizer(self, _drop, caller, number, self._is_open)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._resume("__next__")

    def send(self, value: Any) -> Any:
        return self._resume("send", value)

    def throw(self, error: BaseException) -> Any:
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

    async def aclose(self) -> None:
        try:
            await self._resume_async("close")
        except StopAsyncIteration:
            return

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle a stream of a shared object")

    def _resume(self, *args: Any) -> Any:
        if not self._drop.is_pending:
            raise StopIteration
        try:
            deadline = deadline_after(self._timeout)
            return self._item(
                self._caller.call(RESUME, self._number, args, {}, deadline), StopIteration
            )
        except BaseException:
            self._drop()  # An item may have been lost, so the stream cannot go on.
            raise

    async def _resume_async(self, *args: Any) -> Any:
        if not self._drop.is_pending:
            raise StopAsyncIteration
        try:
            deadline = deadline_after(self._timeout)
            reply = await self._caller.call_async(RESUME, self._number, args, {}, deadline)
            return self._item(reply, StopAsyncIteration)
        except BaseException:
            self._drop()
            raise

    def _item(self, reply: Reply, end: type[Exception]) -> Any:
        kind, value = reply
        if kind == VALUE:
            return value
        if kind != FAILED:
            self._is_open.clear()
        if kind == ENDED:
            raise end if value is None else end(value)
        return _raise(kind, value)


def _drop(caller: ObjectCaller, number: int, is_open: list[bool]) -> None:
    if is_open:
        caller.drop_stream(number)
