"""A call to an object, and its reply, as bytes in the tensors of a request. No I/O.

A message is a header, a pickle, a table of the pickle's buffers, and those buffers. A buffer that
lies in shared memory already stays there: its whole pool is one more input of the request.
"""

import struct
from collections.abc import Iterator, Sequence
from pickle import PickleBuffer
from typing import NamedTuple

import numpy as np

from ..contract.elements import round_up
from ..contract.types import UNKNOWN, Interface, TensorSpec
from .tensors import is_tensor_content

PAGE = 4096
POOL_NAMES = tuple(f"pool{number}" for number in range(32))
_BYTES = np.dtype(np.uint8)
INTERFACE = Interface(
    (
        TensorSpec("call", _BYTES, (UNKNOWN,)),
        # Only its length counts. It gives the reply a shape, so that the worker writes in place.
        TensorSpec("pages", _BYTES, (UNKNOWN,), ("pages",)),
        *(TensorSpec(name, _BYTES, (UNKNOWN,), optional=True) for name in POOL_NAMES),
    ),
    (TensorSpec("reply", _BYTES, (UNKNOWN, PAGE), ("pages", "")),),
)

CALL, GET, SET, DELETE, NAMES, COPY, RESUME, NOTHING, CALL_ON_ROWS = range(9)
"""A call's kinds. Its pickle is [target, name, args, kwargs, dropped, modes, directory, room].

The target is a part's or a stream's `Address`, or None for the object. `dropped` has the numbers of
the references that the caller has let go of, and the negated numbers of calls that it has given up.
`room` is the `GpuRoom` that it offers, or None.

The `args` of a CALL_ON_ROWS are the positions or keywords of the arguments that have rows, their
outlines, their leaves, each leaf's name in `pad`, the real `args`, in which None stands for the
rows, and the directory that the `BatchKey` counts, if any.
"""
VALUE, METHOD, ENDED, RAISED, FAILED = range(5)
"""A reply's kinds.

METHOD has whether it is a coroutine. RAISED has (pickle, buffers, the names of its built-in
classes, summary, traceback). FAILED has (an nnburst error's name, its message).
"""
WITH_REFERENCES = 8
"""Added to a kind if a pickled list of `Description`s comes first. The value's persistent ids are
indexes of that list, or THE_OBJECT."""
THE_OBJECT = -1

Address = tuple[int, tuple[str, ...] | None]
"""A reference's number, and the attributes that lead to it from the object, if any do."""
Description = tuple[Address, int, str, tuple[str, ...] | None]
"""Its address, a number that is equal for one part, its type's name, and its special methods.

A stream has None for those."""
Reader = tuple[int, int]
"""The thread that makes a call, and its asyncio task or 0."""

HEADER = struct.Struct("<QQIIQQ")
"""The call's number, the pickle's length, the number of buffers, the kind, and the `Reader`."""
BATCH = struct.Struct("<IHBB8s8s")
"""A `BatchKey`, which follows a call's header."""
MAY_BE_KEPT, ONLY_COPIED, NO_ROWS, UNEQUAL_ROWS, NOT_PADDABLE, NOT_COMPARABLE = range(6)
"""A key's states. Joining copies every buffer of a call that is ONLY_COPIED, so it can be read
where it lies. The last four keep a call out of any batch."""
BODY_AT = 64
IN_MESSAGE, FLEETING, WRITTEN_BACK, CHANGED = range(-1, -5, -1)
"""In place of a pool's number, for a buffer that lies in the message.

Unpickling copies a FLEETING one, so it can be read where it lies. One that is WRITTEN_BACK stands
for shared memory that could not be lent. If the call writes to it, the worker marks it as CHANGED.
"""
_PIECE_BYTES = 256 << 10
ENTRY = struct.Struct("<qQQ")  # pool, offset, length

Place = tuple[int, int]
"""The number of the pool that a buffer lies in, and its offset there."""


class BatchKey(NamedTuple):
    """Calls whose last three fields are equal can be joined."""

    rows: int = 0
    """0 if it can be in no batch."""
    method: int = 0
    """Its place in `batched`, from 1."""
    state: int = MAY_BE_KEPT
    length_classes: int = 0
    of_others: bytes = b""
    """A digest of the method, the modes and the arguments that have no rows."""
    of_rows: bytes = b""
    """A digest of the outlines, and of the leaves' layouts."""


NO_BATCH = BatchKey()


def is_same_reader(holder: Reader, caller: Reader) -> bool:
    """A stream that a thread reads is also open to the tasks that run in that thread."""
    return holder[0] == caller[0] and holder[1] in (0, caller[1])


def place_in_message(buffer: PickleBuffer) -> Place:
    return (FLEETING if is_tensor_content(memoryview(buffer).obj) else IN_MESSAGE), 0


def message_size(pickled: bytes, buffers: Sequence[PickleBuffer], places: Sequence[Place]) -> int:
    size = round_up(BODY_AT + len(pickled) + ENTRY.size * len(buffers))
    for buffer, (pool, _) in zip(buffers, places, strict=True):
        size += round_up(buffer.raw().nbytes) if pool < 0 else 0
    return size


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """In one piece, the C library would bypass the cache, from which the next reader wants it."""
    for at in range(0, len(source), _PIECE_BYTES):
        target[at : at + _PIECE_BYTES] = source[at : at + _PIECE_BYTES]


def write_buffers(
    memory: memoryview, at: int, buffers: Sequence[PickleBuffer], places: Sequence[Place]
) -> None:
    """`at` is where the pickle ends."""
    offset = round_up(at + ENTRY.size * len(buffers))
    for buffer, place in zip(buffers, places, strict=True):
        length = (content := buffer.raw()).nbytes
        if place[0] >= 0:
            ENTRY.pack_into(memory, at, *place, length)
        else:
            ENTRY.pack_into(memory, at, place[0], offset, length)
            copy_bytes(memory[offset : offset + length], content)
            offset += round_up(length)
        at += ENTRY.size


def read_table(memory: memoryview, at: int, count: int) -> Iterator[tuple[int, int, int]]:
    """Each buffer's pool, offset and length. `at` is where the pickle ends."""
    return ENTRY.iter_unpack(memory[at : at + ENTRY.size * count])
