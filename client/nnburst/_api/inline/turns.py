"""Who may have an inline object now. A call has a turn until it returns, a stream until it ends."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from time import monotonic

from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.objects.messages import (
    ENDED,
    FAILED,
    WITH_REFERENCES,
    Reader,
    is_same_reader,
)
from nnburst_shared.objects.operations import MOST_ITEMS_AHEAD, STALL_SECONDS

from ..._calls.message_workspace import Reply

_LOOK_SECONDS = 0.02


class OpenStream:
    """As in a worker, it is read ahead while others wait."""

    def __init__(self, step: Callable[..., Reply], reader: Reader) -> None:
        """`step` takes a generator's method and its arguments."""
        self.reader = reader
        self.is_over = self.is_dropped = self._has_thread = False
        self._step = step
        self._lock = threading.Lock()
        self._ahead: deque[Reply] = deque()
        self._used_at = monotonic()

    def read(self, method: str, *args: object) -> Reply:
        with self._lock:
            self._used_at = monotonic()
            if method == "send" and args[0] is None:
                method, args = "__next__", ()
            if self._ahead and method == "__next__":
                return self._ahead.popleft()
            if self._ahead and method != "close":
                return _lost(f"`{method}` came too late: the stream was read ahead")
            return self._advance(method, *args)

    def make_way(self, is_awaited: bool) -> bool:
        """Takes a step towards its end, if it should. Returns whether it has."""
        if not (is_awaited or self.is_dropped) or not self._lock.acquire(blocking=False):
            return False
        try:
            if self.is_over:
                return False
            if len(self._ahead) < MOST_ITEMS_AHEAD and not self.is_dropped:
                self._ahead.append(self._advance("__next__"))
                self._used_at = monotonic()
            elif self.is_dropped or monotonic() > self._used_at + STALL_SECONDS:
                self._advance("close")
                self._ahead.append(_lost("the stream was closed, since it was not read"))
            else:
                return False
            return True
        finally:
            self._lock.release()

    def make_way_in_thread(self) -> None:
        """With several turns, its next item may depend on the very call that waits."""

        def run() -> None:
            while self.make_way(is_awaited=True):
                pass
            self._has_thread = False

        if not self._has_thread:
            self._has_thread = True
            threading.Thread(target=copy_context().run, args=[run], daemon=True).start()

    def _advance(self, method: str, *args: object) -> Reply:
        reply = self._step(method, *args)
        self.is_over |= method == "close" or reply[0] in (ENDED, ENDED + WITH_REFERENCES)
        return reply


def _lost(what: str) -> Reply:
    return FAILED, ("StateLostError", f"{what} while other callers waited")


class Turns:
    def __init__(self, most: int) -> None:
        self.streams: list[OpenStream] = []
        self._most = most
        self._calls = self._helpers = 0
        self._changed = threading.Condition()

    @contextmanager
    def taken(self, reader: Reader, has_left: Callable[[], bool]) -> Iterator[None]:
        self._make_way(is_awaited=False)
        has_moved = False
        while not self._take(reader, 0 if has_moved else _LOOK_SECONDS):
            if has_left():
                raise MissedDeadlineError("the object was not free by the deadline")
            has_moved = self._make_way(is_awaited=True)
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def _take(self, reader: Reader, seconds: float) -> bool:
        def has_room() -> bool:
            for ended in [stream for stream in self.streams if stream.is_over]:
                self.streams.remove(ended)
            # Whoever reads a stream may make other calls meanwhile.
            is_reading = any(is_same_reader(stream.reader, reader) for stream in self.streams)
            return self._calls + (self._helpers if is_reading else len(self.streams)) < self._most

        with self._changed:
            is_taken = self._changed.wait_for(has_room, seconds)
            self._calls += is_taken
        return is_taken

    def _make_way(self, is_awaited: bool) -> bool:
        """Helps the streams towards their ends. Returns whether any has moved."""
        if is_awaited and self._most > 1:
            for stream in self.streams.copy():
                stream.make_way_in_thread()
            return False
        with self._changed:
            if self._calls + self._helpers >= self._most:
                return False
            self._helpers += 1
        try:
            return sum(stream.make_way(is_awaited) for stream in self.streams.copy()) > 0
        finally:
            with self._changed:
                self._helpers -= 1
                self._changed.notify_all()
