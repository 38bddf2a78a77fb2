"""Who may have an inline object now. A call has a turn until it returns, a stream until it ends."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic, sleep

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
        self.is_over = self.is_dropped = False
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
        self._calls = 0
        self._changed = threading.Condition()

    @contextmanager
    def taken(self, reader: Reader, has_left: Callable[[], bool]) -> Iterator[None]:
        while not has_left():
            with self._changed:
                if not self._changed.wait_for(lambda: self._calls < self._most, _LOOK_SECONDS):
                    continue
                self._calls += 1
            try:
                self._make_way(is_awaited=False)
                if self._has_room(reader):
                    yield
                    return
                has_moved = self._make_way(is_awaited=True)
            finally:
                with self._changed:
                    self._calls -= 1
                    self._changed.notify()
            sleep(0 if has_moved else _LOOK_SECONDS)
        raise MissedDeadlineError("the object was not free by the deadline")

    def _make_way(self, is_awaited: bool) -> bool:
        return sum(stream.make_way(is_awaited) for stream in self.streams.copy()) > 0

    def _has_room(self, reader: Reader) -> bool:
        """Whoever reads a stream may make other calls meanwhile."""
        with self._changed:
            for ended in [stream for stream in self.streams if stream.is_over]:
                self.streams.remove(ended)
            is_reading = any(is_same_reader(stream.reader, reader) for stream in self.streams)
            return is_reading or self._calls + len(self.streams) <= self._most
