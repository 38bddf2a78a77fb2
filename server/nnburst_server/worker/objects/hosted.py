"""Carries out calls on the object. Only the worker's main thread does so."""

import functools
import inspect
import io
import json
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects.messages import (
    CALL,
    ENDED,
    FAILED,
    GET,
    METHOD,
    RAISED,
    RESUME,
    STREAM,
    VALUE,
)
from nnburst_shared.objects.occupancy import ALIVE, Occupancy
from nnburst_shared.objects.pickling import ValuePickler
from nnburst_shared.objects.recipe import Surroundings
from nnburst_shared.system.segments import Segment

from ...statistics.counters import Counters

if TYPE_CHECKING:
    import asyncio

Streams = dict[int, Any]
"""One client's open generators, each under the number of the call that made it."""
Outcome = tuple[int, Any]
"""A reply's kind and value."""

_SPECIAL_METHODS = "call", "contains", "delitem", "getitem", "iter", "aiter", "len", "setitem"
_ASYNC_NAMES = {"__next__": "__anext__", "send": "asend", "throw": "athrow", "close": "aclose"}


class HostedObject:
    def __init__(self, built: Any, surroundings: Surroundings, counters: Counters) -> None:
        self.built = built
        self.counters = counters
        self.pickler = ValuePickler(is_in_worker=True)
        self.occupancy: Occupancy | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._file = Segment.create(1) if surroundings.replicas > 1 else None
        if self._file:
            self.occupancy = Occupancy(self._file.name)
            self.occupancy.take(ALIVE)
        self.facts = json.dumps(
            _describe(built, surroundings.batched) | {"occupancy": self._file and self._file.name}
        )

    def perform(self, kind: int, number: int, call: Sequence[Any], streams: Streams) -> Outcome:
        name, args, kwargs, dropped = call
        try:
            for stream in dropped:
                self.close_stream(streams.pop(stream, None))
            if kind == CALL:
                result = (self.built if name == "__call__" else getattr(self.built, name))(
                    *args, **kwargs
                )
                if _is_lazy(type(result)):
                    return self._open(result, number, streams)
                return VALUE, result
            if kind == GET:
                value = getattr(self.built, name)
                return (METHOD, None) if _is_method(value) else (VALUE, value)
            return self._resume(streams, name, *args) if kind == RESUME else (VALUE, None)
        except BaseException as error:
            return self._raised(error)

    def close_stream(self, stream: Any) -> None:
        try:
            if hasattr(stream, "aclose"):
                self.wait_for(stream.aclose())
            elif hasattr(stream, "close"):
                stream.close()
        except Exception:
            traceback.print_exc()  # Its caller has gone, so this goes to the log.

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        import asyncio  # Slow to import, and loaded already if the object has coroutines.

        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(awaitable)

    def _open(self, result: Any, number: int, streams: Streams) -> Outcome:
        if inspect.iscoroutine(result) and not _is_lazy(type(result := self.wait_for(result))):
            return VALUE, result
        if len(streams) >= limits.STREAMS_PER_CLIENT:
            message = f"a client may have {limits.STREAMS_PER_CLIENT} open streams; close some"
            return FAILED, ("ResourceExhaustedError", message)
        streams[number] = result
        return STREAM, number

    def _resume(self, streams: Streams, number: int, method: str, *args: Any) -> Outcome:
        if (stream := streams.pop(number, None)) is None:
            message = "the stream has gone with its worker, or was opened before fork()"
            return FAILED, ("StateLostError", message)
        try:
            if method == "close" and not hasattr(stream, "close") and not hasattr(stream, "aclose"):
                item = None
            elif hasattr(stream, "__anext__") and not hasattr(stream, "__next__"):
                item = self.wait_for(getattr(stream, _ASYNC_NAMES[method])(*args))
            else:
                item = getattr(stream, method)(*args)
        except (StopIteration, StopAsyncIteration) as end:
            return ENDED, getattr(end, "value", None)
        if method == "close":
            return ENDED, None
        streams[number] = stream
        return VALUE, item

    def _raised(self, error: BaseException) -> Outcome:
        self.counters.errors += 1
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        summary = "".join(traceback.format_exception_only(error)).strip()
        # In a pickle of its own, so that the traceback arrives even if the class cannot.
        try:
            pickled, buffers = self.pickler.dumps(error)
        except Exception as failure:
            return RAISED, (b"", [], f"{summary} (it cannot be pickled: {failure})", text)
        return RAISED, (pickled, [bytearray(buffer.raw()) for buffer in buffers], summary, text)


def _makes_lazy_values(kind: Any) -> bool:
    """Whether values of this type are coroutines or streams."""
    is_iterator = hasattr(kind, "__next__") or hasattr(kind, "__anext__")
    return kind.__name__ == "coroutine" or (is_iterator and not issubclass(kind, io.IOBase))


_is_lazy: Callable[[type], bool] = functools.lru_cache(1024)(_makes_lazy_values)


def _is_method(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def _describe(built: Any, batched: Sequence[str]) -> dict[str, Any]:
    """It reads no property, since that would run the object's code."""
    names = [name for name in dir(built) if not name.startswith("__")]
    special = [name for part in _SPECIAL_METHODS if getattr(type(built), name := f"__{part}__", 0)]
    special = [name for name in special if name != "__call__" or callable(built)]
    members = {name: inspect.getattr_static(built, name, None) for name in names}
    members = {name: getattr(member, "__func__", member) for name, member in members.items()}
    methods = [n for n, member in members.items() if callable(member) and _is_method(member)]
    members["__call__"] = built if inspect.isroutine(built) else getattr(built, "__call__", None)  # noqa: B004
    first_parameters = {}
    for name in batched:
        if not callable(method := built if name == "__call__" else getattr(built, name, None)):
            raise InvalidArgumentError(f"batched names {name!r}, which is no method of the object")
        first_parameters[name] = ""
        with suppress(StopIteration, TypeError, ValueError):
            first_parameters[name] = next(iter(inspect.signature(method).parameters))
    return {
        "names": names,
        "methods": methods + special,
        "coroutines": [n for n, member in members.items() if inspect.iscoroutinefunction(member)],
        "first_parameters": first_parameters,
    }
