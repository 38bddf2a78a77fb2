"""Keeps the bodies of requests within bounds, however many come and however they are compressed."""

import io
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError, MissedDeadlineError, past_limit

SMALL_BYTES = 64 << 10
"""A body of up to this size needs no budget."""
_STEP_BYTES = 256 << 10
_USUAL_RATIO = 8
_CALLER_CHECK_SECONDS = 0.1


class Limit(NamedTuple):
    what: str
    most: int

    def check(self, size: int) -> None:
        if size > self.most:
            raise past_limit(self.what, size, self.most)


REQUEST = Limit("bytes in a request", limits.INLINE_TENSOR_BYTES)


class Budget:
    """Bytes that requests hold. One at a time may overdraw it, so that one can always finish."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left = limits.BODY_BYTES_AT_ONCE
        self._held: dict[object, int] = {}
        self._overdrawer: object = None
        self._waiting: list[Future[None]] = []

    def take(self, holder: object, size: int) -> Future[None] | None:
        """Returns None if the bytes are taken. Otherwise, try again when the future is done."""
        with self._lock:
            if size > self._left:
                if self._overdrawer is not None and self._overdrawer is not holder:
                    self._waiting.append(future := Future[None]())
                    future.set_running_or_notify_cancel()  # From now on it cannot be cancelled.
                    return future
                self._overdrawer = holder
            self._left -= size
            self._held[holder] = self._held.get(holder, 0) + size
        return None

    def release(self, holder: object) -> None:
        if holder not in self._held:
            return
        with self._lock:
            self._left += self._held.pop(holder)
            if self._overdrawer is holder:
                self._overdrawer = None
            waiting, self._waiting = self._waiting, []
        for future in waiting:
            future.set_result(None)


def is_compressed(data: bytes) -> bool:
    """Whether it begins as gzip or zlib does. None of the driver's protobuf messages can."""
    return data.startswith((b"\x1f\x8b", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"))


def inflate(
    data: bytes, limit: Limit, budget: Budget, holder: object, is_wanted: Callable[[], bool]
) -> bytes:
    """A body that grows unusually is measured before it is kept, in case it is past the limit."""
    size, usual, kept = 0, max(SMALL_BYTES, _USUAL_RATIO * len(data)), io.BytesIO()
    for piece in _pieces(data, is_wanted):
        limit.check(size := size + len(piece))
        if size <= usual:
            kept.write(piece)
    if size > usual:
        kept = io.BytesIO()
        while room := budget.take(holder, size):
            while not wait([room], _CALLER_CHECK_SECONDS).done:
                _check_wanted(is_wanted)
        kept.writelines(_pieces(data, is_wanted))
    return kept.getvalue()


def _pieces(data: bytes, is_wanted: Callable[[], bool]) -> Iterator[bytes]:
    # Some HTTP clients send deflate without zlib's header. Adding 32 accepts gzip's header too.
    has_header = is_compressed(data) or (data[:1] and data[0] & 0xF == zlib.DEFLATED)
    window = zlib.MAX_WBITS + 32 if has_header else -zlib.MAX_WBITS
    inflater = zlib.decompressobj(window)
    try:
        for start in range(0, len(data), SMALL_BYTES):
            rest = data[start : start + SMALL_BYTES]
            while rest:
                _check_wanted(is_wanted)
                if inflater.eof:  # A gzip file may have several members.
                    inflater = zlib.decompressobj(window)
                yield inflater.decompress(rest, _STEP_BYTES)
                rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise InvalidArgumentError(f"the compressed body cannot be read: {error}") from None
    if data and not inflater.eof:
        raise InvalidArgumentError("the compressed body cannot be read: it ends too soon")


def _check_wanted(is_wanted: Callable[[], bool]) -> None:
    if not is_wanted():
        raise MissedDeadlineError("the request was cancelled")
