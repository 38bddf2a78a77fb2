"""The parts of a channel that are written in C, and what stands in for them without a compiler."""

import os
import time
from typing import Protocol

from ..system.sockets import NO_WAIT, RawSocket
from . import mailbox

try:
    from . import _polling
except ImportError:
    _BUILT = False
else:
    _BUILT = True


def is_available() -> bool:
    return _BUILT and os.environ.get("NNBURST_POLLING") != "0"


def ring(peer: RawSocket, sequence: int) -> None:
    try:  # noqa: SIM105 (contextlib.suppress costs a microsecond)
        peer.send(mailbox.DOORBELLS[sequence & 0xFF], NO_WAIT)
    except OSError:
        pass  # A full socket wakes the peer anyway, and a closed one is seen on reading.


class Word(Protocol):
    """A sequence number that one process publishes and another waits on."""

    def publish(self, sequence: int, fields: bytes, /) -> bool:
        """Stores both and the time, and says whether the waiter needs a byte on the socket."""

    def publish_quietly(self, sequence: int, fields: bytes, /) -> bool:
        """As `publish`, for a waiter that was not told to hand off, and so is on the socket."""

    def read(self) -> int: ...

    def mark_asleep(self, seen: int, /) -> bool:
        """Asks for a byte on the socket when the word changes. False if it has changed already."""


class Sender(Protocol):
    def post(
        self, sequence: int, slot: int, mode: int, body: bytes, deadline: int | None, /
    ) -> None:
        """Writes a call to the mailbox, and wakes the worker."""

    def exchange(
        self, sequence: int, slot: int, mode: int, body: bytes, deadline: int | None, /
    ) -> bytes | None:
        """Posts a call, and may wait a moment for the reply.

        Returns b"" for a REPEATED reply, and the body of a SHAPES reply. None means any other
        reply, or none yet.
        """


class _PlainWord:
    """Without atomics the waiter always sleeps, and the socket orders the writes."""

    def __init__(self, memory: memoryview) -> None:
        self._words = memory.cast("I")
        self._fields = memory[8:]
        self._time = memory[56:].cast("q")

    def publish(self, sequence: int, fields: bytes, /) -> bool:
        self._fields[: len(fields)] = fields
        self._time[0] = time.monotonic_ns()
        self._words[0] = sequence << 1
        return True

    publish_quietly = publish

    def read(self) -> int:
        return self._words[0] >> 1

    def mark_asleep(self, seen: int, /) -> bool:
        return True


class PlainSender:
    def __init__(self, memory: memoryview, peer: RawSocket) -> None:
        self._word = _PlainWord(memory[mailbox.REQUEST_HEAD])
        self._body = memory[mailbox.REQUEST_BODY_AT :]
        self._peer = peer

    def post(
        self, sequence: int, slot: int, mode: int, body: bytes, deadline: int | None, /
    ) -> None:
        self._body[: len(body)] = body
        self._word.publish(sequence, mailbox.CALL.pack(slot, mode, len(body), deadline or -1))
        ring(self._peer, sequence)

    exchange = post


def word_at(memory: memoryview, polling: bool) -> Word:
    return _polling.Word(memory) if polling else _PlainWord(memory)


def native_sender(memory: memoryview, peer: RawSocket, board: int, channel: int) -> Sender:
    """`board` is a descriptor."""
    return _polling.Sender(memory, peer.fileno(), board, channel)
