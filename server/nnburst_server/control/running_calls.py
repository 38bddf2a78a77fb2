"""A table of the calls that a worker is running, for when it has died or seems to be stuck.

It is in shared memory, since no signal handler runs at SIGKILL. The first record has the number of
others, and of the pieces of abandoned work that hold up all calls. Each channel has one record, of
int64 words: the model, the client and its pid; how many words follow, which is 0 between calls; and
each input's position, rank and extents, while they fit.
After the records come the channels' places: each one's ticket, and the address of its mailbox.
"""

import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from nnburst_shared.channel import mailbox
from nnburst_shared.contract import limits
from nnburst_shared.contract.types import Shape
from nnburst_shared.system import clock, memfd

_WORDS = 64
_RECORD = struct.Struct(f"={_WORDS}q")
LENGTH_AT = 3
"""`Record` in native/loop.h has the same layout."""
_PLACE = struct.Struct(f"={mailbox.TICKET_BYTES}sq")
_PLACES_AT = (1 + limits.BURSTS_PER_WORKER) * _RECORD.size


class RunningCall(NamedTuple):
    model: int
    client: int
    pid: int
    shapes: dict[int, Shape]
    """By the inputs' positions."""


class OpenCall(NamedTuple):
    """One that has been posted, and not answered."""

    ticket: bytes
    sequence: int
    is_running: bool
    is_wanted: bool


def create_table() -> int:
    descriptor = memfd.create("nnburst-calls")
    memfd.fix_size(descriptor, _PLACES_AT + limits.BURSTS_PER_WORKER * _PLACE.size)
    return descriptor


class CallTable:
    """The worker's side."""

    def __init__(self, descriptor: int) -> None:
        self._words = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        os.close(descriptor)

    def record_of(self, channel: int) -> memoryview:
        self._words[0] = max(self._words[0], channel + 1)
        return self._words[(1 + channel) * _WORDS :][:_WORDS]

    def set_place(self, channel: int, ticket: bytes = b"", mailbox_address: int = 0) -> None:
        """With the defaults, it says that the channel has closed."""
        _PLACE.pack_into(self._words, _PLACES_AT + channel * _PLACE.size, ticket, mailbox_address)

    @contextmanager
    def abandoned_work(self) -> Iterator[None]:
        """Calls that seem to run meanwhile only wait for it, so they do not save a stuck worker."""
        self._words[1] += 1
        try:
            yield
        finally:
            self._words[1] -= 1


def pack_inputs(shapes: Iterable[tuple[int, Shape]]) -> memoryview:
    """The words of a record from LENGTH_AT on."""
    words: list[int] = []
    for position, shape in shapes:
        if LENGTH_AT + len(words) + len(shape) + 3 <= _WORDS:
            words += (position, len(shape), *shape)
    return memoryview(struct.pack(f"={1 + len(words)}q", 1 + len(words), *words)).cast("q")


def read_running(descriptor: int) -> list[RunningCall]:
    return [
        RunningCall(model, client, pid, dict(_unpack_inputs(words[: length - 1])))
        for model, client, pid, length, *words in _read_records(descriptor)
        if length
    ]


def read_open(descriptor: int, worker: int, cancelled: Mapping[bytes, int]) -> list[OpenCall]:
    """`cancelled` has the latest cancelled call of each burst that is open.

    It reads the mailboxes in the worker's memory. So it needs no help from a worker whose GIL is
    held, and calls pay nothing for it.
    """
    calls, records = [], _read_records(descriptor)
    is_held_up = _RECORD.unpack(os.pread(descriptor, _RECORD.size, 0))[1]
    places = _PLACE.iter_unpack(os.pread(descriptor, len(records) * _PLACE.size, _PLACES_AT))
    for record, (ticket, address) in zip(records, places, strict=True):
        if not address:
            continue
        is_running, is_wanted = bool(record[LENGTH_AT]), ticket in cancelled and not is_held_up
        try:
            sequence, answered, given_up, deadline = _read_mailbox(worker, address)
        except (OSError, ValueError, struct.error):  # A hardened kernel forbids it.
            if is_running:
                calls.append(OpenCall(ticket, 0, is_running, is_wanted))
            continue
        if sequence != answered:
            is_late = deadline != -1 and deadline <= clock.now()
            is_wanted &= not is_late and sequence not in (given_up, cancelled.get(ticket))
            calls.append(OpenCall(ticket, sequence, is_running, is_wanted))
    return calls


def _read_mailbox(worker: int, address: int) -> tuple[int, int, int, int]:
    """The latest calls that were posted, answered and given up, and the deadline."""
    with open(f"/proc/{worker}/mem", "rb", buffering=0) as memory:
        head = os.pread(memory.fileno(), mailbox.REPLY_HEAD.stop, address)
    posted, answered, given_up = (
        struct.unpack_from("=I", head, field.start)[0]
        for field in (mailbox.REQUEST_HEAD, mailbox.REPLY_HEAD, mailbox.GIVEN_UP)
    )
    deadline = mailbox.CALL.unpack_from(head, mailbox.CALL_AT)[-1]
    return posted >> 1, answered >> 1, given_up - 1, deadline


def _read_records(descriptor: int) -> list[tuple[int, ...]]:
    """A crashing engine may have written anything there, so this trusts no number."""
    count = _RECORD.unpack(os.pread(descriptor, _RECORD.size, 0))[0] % (
        limits.BURSTS_PER_WORKER + 1
    )
    return list(_RECORD.iter_unpack(os.pread(descriptor, count * _RECORD.size, _RECORD.size)))


def _unpack_inputs(words: list[int]) -> Iterator[tuple[int, Shape]]:
    while len(words) > 1 and words[1] >= 0:
        position, rank, *words = words
        yield position, tuple(words[:rank])
        words = words[rank:]
