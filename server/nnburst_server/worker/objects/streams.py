"""An iterator that a client reads. It holds its turn until it ends, and may be read ahead."""

import contextvars
import sys
import types
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pickle import PickleBuffer, loads
from typing import Any

from nnburst_shared.objects.messages import ENDED, FAILED, RAISED, WITH_REFERENCES, Reader
from nnburst_shared.objects.modes import Modes
from nnburst_shared.objects.operations import MOST_ITEMS_AHEAD

from .callers import Callers
from .holdings import Holder
from .lanes import Flow, Lanes, TaskLane, ThreadLane, leave_native_loop
from .packing import Packed, Packer, failure, plain
from .torch_modes import ModeScope

MOST_BYTES_AHEAD = 64 << 20
_ASYNC_NAMES = {"__next__": "__anext__", "send": "asend", "throw": "athrow", "close": "aclose"}
_GENERATORS = types.GeneratorType, types.AsyncGeneratorType


def is_async(iterator: object) -> bool:
    return not hasattr(iterator, "__next__")


class _Interest:
    """Whether a stream's reader still wants items."""

    def __init__(self, holder: Holder) -> None:
        self.is_closing = False
        self.of_reading = Callers(())
        self._holder = holder

    def has_given_up(self) -> bool:
        return self.is_closing or self._holder.has_gone or self.of_reading.have_left()


class Stream:
    def __init__(
        self,
        iterator: Any,
        holder: Holder,
        reader: Reader,
        modes: Modes,
        directory: str,
        thread: ThreadLane | None,
        lanes: Lanes,
        packer: Packer,
        on_end: Callable[["Stream"], None],
    ) -> None:
        """Without a `thread`, a plain iterator runs on the main thread."""
        self.reader = reader
        self.stalled_seconds = 0.0
        """How long others have waited for its reader since that last read."""
        self.is_running = False
        self._iterator = iterator
        self._lane: TaskLane | ThreadLane | None = lanes.task() if is_async(iterator) else thread
        self._scope, self._context = ModeScope(modes), contextvars.copy_context()
        self._packer, self._on_end, self._timed_work = packer, on_end, lanes.timed_work
        self._interest, self._canceller = _Interest(holder), lanes.canceller
        self._callers = Callers((self._interest,), directory)
        self._ahead: deque[Packed] = deque()
        self._bytes_ahead = 0
        self._has_been_sent_to = False
        self._waiting: list[Callable[[None], None]] = []

    @property
    def can_read_ahead(self) -> bool:
        is_full = len(self._ahead) >= MOST_ITEMS_AHEAD or self._bytes_ahead >= MOST_BYTES_AHEAD
        return not (is_full or self._has_been_sent_to or self.is_running or self._iterator is None)

    def read(
        self, method: str, args: Sequence[Any], reader: Reader, modes: Modes, callers: Callers
    ) -> Flow[Packed]:
        """`method` is a plain generator's, also for an async one."""
        if self._lane:
            yield leave_native_loop
        self.reader, self.stalled_seconds, self._scope.wanted = reader, 0.0, modes
        self._interest.of_reading, self._interest.is_closing = callers, method == "close"
        if method == "send" and args[0] is None:
            method, args = "__next__", ()
        self._has_been_sent_to |= method == "send"
        while self.is_running and not (self._ahead and method == "__next__"):
            yield self._waiting.append
        if self._ahead and method == "__next__":
            self._bytes_ahead -= _size(packed := self._ahead.popleft())
            return packed
        if self._ahead and method != "close":
            yield from self.close()
            return failure(
                "StateLostError",
                f"`{method}` came too late: the stream was read ahead while other callers waited",
            )
        self._ahead.clear()
        return (yield from self._step(method, args, is_ahead=False))

    def read_ahead(self) -> Flow[None]:
        yield from self._step("__next__", (), is_ahead=True)

    def close(self, reason: str = "") -> Flow[None]:
        """For a stream that nobody closes by name. Its reader gets `reason` after the last item."""
        if self._lane:
            yield leave_native_loop
        self._has_been_sent_to = True  # Nothing more is read ahead.
        self._interest.is_closing = True
        while self.is_running:
            yield self._waiting.append
        if self._iterator is not None:
            if reason:
                self._ahead.append(failure("StateLostError", reason))
            kind, pickled, _, _ = yield from self._step("", (), is_ahead=False)
            if kind == RAISED:  # It has no caller, so this goes to the log.
                print(loads(pickled)[-1], file=sys.stderr)

    def _step(self, method: str, args: Sequence[Any], is_ahead: bool) -> Flow[Packed]:
        """Without a method, it does what collecting the iterator would."""
        if self._iterator is None:
            return self._packer.error(args[0]) if method == "throw" else plain(ENDED)
        self.is_running, lane = True, self._lane
        if not lane:
            packed: Packed = self._context.run(self._advance, method, args)
        elif isinstance(lane, TaskLane):
            with self._timed_work():
                packed = yield lane.run(partial(self._advance_async, method, args))
        else:
            with self._timed_work():
                packed = yield lane.run(partial(self._context.run, self._advance, method, args))
        self.is_running = False
        if is_last(packed) or (packed[0] == RAISED and self._is_over(method)):
            self._iterator = self._lane = None
            self._callers.have_left()  # So that a thread of the generator's learns how it ended.
            self._callers.waiting = ()
            self._on_end(self)
        if is_ahead:  # A generator may yield one array again and again, with new content.
            kind, pickled, buffers, staying = packed
            copies = [PickleBuffer(bytearray(buffer.raw())) for buffer in buffers]
            self._ahead.append((kind, pickled, copies, staying))
            self._bytes_ahead += _size(packed)
        waiting, self._waiting = self._waiting, []
        for go_on in waiting:
            go_on(None)
        return packed

    def _advance(self, method: str, args: Sequence[Any]) -> Packed:
        self._callers.enter()
        try:
            step = self._method(method, "close")
            box = [step and self._scope.run(partial(step, *args))]
        except BaseException as error:
            return self._pack_end(error, method)
        return self._pack_item(box, method)

    async def _advance_async(self, method: str, args: Sequence[Any]) -> Packed:
        self._callers.enter()
        is_closing = method in ("", "close")  # Its clean-up must run to the end.
        try:
            step = self._method(_ASYNC_NAMES.get(method, ""), "aclose")
            with nullcontext() if is_closing else self._canceller.watching(self._callers):
                box = [step and await self._scope.wait_for(step(*args))]
        except BaseException as error:
            return self._pack_end(error, method)
        return self._pack_item(box, method)

    def _method(self, name: str, closing: str) -> Any:
        if not name and type(self._iterator) not in _GENERATORS:
            return None
        if name in ("", closing):
            return getattr(self._iterator, closing, None)
        return getattr(self._iterator, name)

    def _pack_item(self, box: list[Any], method: str) -> Packed:
        if method in ("", "close"):
            return self._pack_end(StopIteration(), method)
        return self._packer.result(box)

    def _pack_end(self, error: BaseException, method: str) -> Packed:
        has_stopped = isinstance(error, StopIteration | StopAsyncIteration)
        if has_stopped or self._is_over(method):
            self._scope.close()
        if has_stopped:
            return self._packer.result([getattr(error, "value", None)], kind=ENDED)
        return self._packer.error(error)

    def _is_over(self, method: str) -> bool:
        """After an error. Some iterators go on then, as `map` does."""
        frames = (getattr(self._iterator, name, True) for name in ("gi_frame", "ag_frame"))
        return not method or None in frames


def is_last(packed: Packed) -> bool:
    return packed[0] in (ENDED, ENDED + WITH_REFERENCES, FAILED)


def _size(packed: Packed) -> int:
    return len(packed[1]) + sum(buffer.raw().nbytes for buffer in packed[2])
