"""A table of the calls that a worker is running, for `status` and for when it is dead or stuck.

It is in shared memory, since no signal handler runs at SIGKILL. The first record has the number of
others, of the pieces of abandoned work that hold up all calls, and of the turns. Each channel has
one record, of 8-byte words: the model, the client and its pid; how many words follow, which is 0
between calls; each input's position, rank and extents, while they fit; when the call began; and
its method, once an object runs that.
After the records come the channels' places: each one's ticket, and the address of its mailbox.
Last come an object's turns that belong to no one call, such as streams: their start and method.
"""

import functools
import mmap
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

from nnburst_shared.channel import mailbox
from nnburst_shared.contract import limits
from nnburst_shared.contract.types import Shape
from nnburst_shared.system import clock, memfd

_WORDS, _METHOD_BYTES = 64, 64
LENGTH_AT, BEGAN_AT, METHOD_AT = 3, 55, 56
_RECORD = struct.Struct(f"={BEGAN_AT}qd{_METHOD_BYTES}s")
"""`Record` in native/loop.h has the same layout."""
_ABANDONED_AT, _TURNS_USED_AT = 1, 2
_PLACE = struct.Struct(f"={mailbox.TICKET_BYTES}sq")
_PLACES_AT = (1 + limits.BURSTS_PER_WORKER) * _RECORD.size
_TURN = struct.Struct(f"=d{_METHOD_BYTES}s")
_TURNS_AT = _PLACES_AT + limits.BURSTS_PER_WORKER * _PLACE.size
_MOST_TURNS = 4 * limits.CONCURRENCY
STREAM_ITEM = b"\xff".ljust(_METHOD_BYTES, b"\0")
"""In place of a method, for a call that reads a stream. The stream's turn stands for it."""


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


class Running(NamedTuple):
    method: str
    """Empty for a model of tensors."""
    seconds: float


@dataclass
class Activity:
    """What one model is doing."""

    running: list[Running] = field(default_factory=list)
    waiting: int = 0


def create_table() -> int:
    descriptor = memfd.create("nnburst-calls")
    memfd.fix_size(descriptor, _TURNS_AT + _MOST_TURNS * _TURN.size)
    return descriptor


class CallTable:
    """The worker's side."""

    def __init__(self, descriptor: int) -> None:
        self._words = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self._free_turns: list[int] = []
        os.close(descriptor)

    def record_of(self, channel: int) -> memoryview:
        self._words[0] = max(self._words[0], channel + 1)
        return self._words[(1 + channel) * _WORDS :][:_WORDS]

    def set_place(self, channel: int, ticket: bytes = b"", mailbox_address: int = 0) -> None:
        """With the defaults, it says that the channel has closed."""
        _PLACE.pack_into(self._words, _PLACES_AT + channel * _PLACE.size, ticket, mailbox_address)

    def begin_turn(self, began: float, method: bytes) -> int:
        """Returns a number for `end_turn`. For one thread only."""
        turn = self._free_turns.pop() if self._free_turns else self._words[_TURNS_USED_AT]
        if turn < _MOST_TURNS:
            _TURN.pack_into(self._words, _TURNS_AT + turn * _TURN.size, began, method)
            self._words[_TURNS_USED_AT] = max(self._words[_TURNS_USED_AT], turn + 1)
        return turn

    def end_turn(self, turn: int) -> None:
        if turn < _MOST_TURNS:
            _TURN.pack_into(self._words, _TURNS_AT + turn * _TURN.size, 0.0, b"")
            self._free_turns.append(turn)

    @contextmanager
    def abandoned_work(self) -> Iterator[None]:
        """Calls that seem to run meanwhile only wait for it, so they do not save a stuck worker."""
        self._words[_ABANDONED_AT] += 1
        try:
            yield
        finally:
            self._words[_ABANDONED_AT] -= 1


@functools.lru_cache(1024)
def pack_method(name: str) -> bytes:
    """The bytes of a record from METHOD_AT on. A copy and `dir` have no name."""
    encoded = (name or "(the proxy's own)").encode(errors="backslashreplace")
    return encoded[:_METHOD_BYTES].ljust(_METHOD_BYTES, b"\0")


def pack_inputs(shapes: Iterable[tuple[int, Shape]]) -> memoryview:
    """The words of a record from LENGTH_AT on."""
    words: list[int] = []
    for position, shape in shapes:
        if LENGTH_AT + len(words) + len(shape) + 3 <= BEGAN_AT:
            words += (position, len(shape), *shape)
    return memoryview(struct.pack(f"={1 + len(words)}q", 1 + len(words), *words)).cast("q")


def read_running(descriptor: int) -> list[RunningCall]:
    return [
        RunningCall(model, client, pid, dict(_unpack_inputs(words[: length - 1])))
        for model, client, pid, length, *words, _, _ in _read_records(descriptor)
        if length
    ]


def read_open(descriptor: int, worker: int, cancelled: Mapping[bytes, int]) -> list[OpenCall]:
    """`cancelled` has the latest cancelled call of each burst that is open."""
    is_held_up = _read_header(descriptor)[_ABANDONED_AT]
    return [
        call._replace(is_wanted=False) if is_held_up else call
        for call, _ in _read_open(descriptor, worker, cancelled)
    ]


def read_activities(
    descriptor: int, worker: int, cancelled: Mapping[bytes, int], object_model: int
) -> dict[int, Activity]:
    """By model. `object_model` is the number of the worker's Python object, or 0 without one."""
    found: dict[int, Activity] = defaultdict(Activity)
    for call, (model, *_, began, method) in _read_open(descriptor, worker, cancelled):
        # An object's call may have been handed over with others, and yet be behind them.
        if not call.is_running or (object_model and not method[0]):
            found[model].waiting += call.is_wanted
        elif method != STREAM_ITEM:
            found[model].running.append(_running(began, method))
    count = _read_header(descriptor)[_TURNS_USED_AT] % (_MOST_TURNS + 1)
    for began, method in _TURN.iter_unpack(os.pread(descriptor, count * _TURN.size, _TURNS_AT)):
        if began:
            found[object_model].running.append(_running(began, method))
    return found


def _running(began: float, method: bytes) -> Running:
    name = method.partition(b"\0")[0].decode(errors="ignore")
    return Running(name, monotonic() - began if 0 < began < monotonic() else 0.0)


def _read_open(
    descriptor: int, worker: int, cancelled: Mapping[bytes, int]
) -> Iterator[tuple[OpenCall, tuple[Any, ...]]]:
    """Each call with its record.

    It reads the mailboxes in the worker's memory. So it needs no help from a worker whose GIL is
    held, and calls pay nothing for it.
    """
    records = _read_records(descriptor)
    places = _PLACE.iter_unpack(os.pread(descriptor, len(records) * _PLACE.size, _PLACES_AT))
    for record, (ticket, address) in zip(records, places, strict=True):
        if not address:
            continue
        is_running, is_wanted = bool(record[LENGTH_AT]), ticket in cancelled
        try:
            sequence, answered, given_up, deadline = _read_mailbox(worker, address)
        except (OSError, ValueError, struct.error):  # A hardened kernel forbids it.
            if is_running:
                yield OpenCall(ticket, 0, is_running, is_wanted), record
            continue
        if sequence != answered:
            is_late = deadline != -1 and deadline <= clock.now()
            is_wanted &= not is_late and sequence not in (given_up, cancelled.get(ticket))
            yield OpenCall(ticket, sequence, is_running, is_wanted), record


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


def _read_header(descriptor: int) -> tuple[int, ...]:
    return _RECORD.unpack(os.pread(descriptor, _RECORD.size, 0))


def _read_records(descriptor: int) -> list[tuple[Any, ...]]:
    """A crashing engine may have written anything there, so this trusts no number."""
    count = _read_header(descriptor)[0] % (limits.BURSTS_PER_WORKER + 1)
    return list(_RECORD.iter_unpack(os.pread(descriptor, count * _RECORD.size, _RECORD.size)))


def _unpack_inputs(words: list[int]) -> Iterator[tuple[int, Shape]]:
    while len(words) > 1 and words[1] >= 0:
        position, rank, *words = words
        yield position, tuple(words[:rank])
        words = words[rank:]
