"""A table of the calls that a worker is running, which the daemon reads once the worker has died.

It is in shared memory, since no signal handler runs at SIGKILL. The first record has the number of
others. Each channel has one, of int64 words: the model, the client and its pid; how many words
follow, which is 0 between calls; and each input's position, rank and extents, while they fit.
"""

import mmap
import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nnburst_shared.contract import limits
from nnburst_shared.contract.types import Shape
from nnburst_shared.system import memfd

_WORDS = 64
_RECORD = struct.Struct(f"={_WORDS}q")
LENGTH_AT = 3
"""`Record` in native/loop.h has the same layout."""


class RunningCall(NamedTuple):
    model: int
    client: int
    pid: int
    shapes: dict[int, Shape]
    """By the inputs' positions."""


def create_table() -> int:
    descriptor = memfd.create("nnburst-calls")
    memfd.fix_size(descriptor, (1 + limits.BURSTS_PER_WORKER) * _RECORD.size)
    return descriptor


class CallTable:
    """The worker's side."""

    def __init__(self, descriptor: int) -> None:
        self._words = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        os.close(descriptor)

    def record_of(self, channel: int) -> memoryview:
        self._words[0] = max(self._words[0], channel + 1)
        return self._words[(1 + channel) * _WORDS :][:_WORDS]


def pack_inputs(shapes: Iterable[tuple[int, Shape]]) -> memoryview:
    """The words of a record from LENGTH_AT on."""
    words: list[int] = []
    for position, shape in shapes:
        if LENGTH_AT + len(words) + len(shape) + 3 <= _WORDS:
            words += (position, len(shape), *shape)
    return memoryview(struct.pack(f"={1 + len(words)}q", 1 + len(words), *words)).cast("q")


def read_running(descriptor: int) -> list[RunningCall]:
    """A crashing engine may have written anything there, so this trusts no number."""
    count = _RECORD.unpack(os.pread(descriptor, _RECORD.size, 0))[0] % (
        limits.BURSTS_PER_WORKER + 1
    )
    records = _RECORD.iter_unpack(os.pread(descriptor, count * _RECORD.size, _RECORD.size))
    return [
        RunningCall(model, client, pid, dict(_unpack_inputs(words[: length - 1])))
        for model, client, pid, length, *words in records
        if length
    ]


def _unpack_inputs(words: list[int]) -> Iterator[tuple[int, Shape]]:
    while len(words) > 1 and words[1] >= 0:
        position, rank, *words = words
        yield position, tuple(words[:rank])
        words = words[rank:]
