"""A call to an object, and its reply, as bytes in the tensors of a request. No I/O.

A message is a header, a pickle, a table of the pickle's buffers, and those buffers. A buffer that
lies in shared memory already stays there: its whole pool is one more input of the request.
"""

import struct
from collections.abc import Iterator, Sequence
from pickle import PickleBuffer

import numpy as np

from ..contract.elements import round_up
from ..contract.types import UNKNOWN, Interface, TensorSpec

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

CALL, GET, RESUME, NOTHING = range(4)
"""A call's kinds. Its pickle is (name, args, kwargs, the streams that its caller has dropped).

RESUME has a stream's number for a name, and for args a generator's method and its arguments."""
VALUE, METHOD, STREAM, ENDED, RAISED, FAILED = range(6)
"""A reply's kinds.

RAISED has (pickle, buffers, summary, traceback). FAILED has (an nnburst error's name, its message).
"""

HEADER = struct.Struct("<QQII")
"""The call's number, the length of the pickle, the number of buffers, and the kind."""
BATCH = struct.Struct("<Q16s")
"""Follows a call's header: its rows, or 0, and a digest that is equal for calls that can batch."""
BODY_AT = 64
IN_MESSAGE = -1
_PIECE_BYTES = 256 << 10
_ENTRY = struct.Struct("<qQQ")  # pool, offset, length

Place = tuple[int, int] | None
"""The number of the pool that a buffer lies in, and its offset. None: it goes in the message."""


def message_size(pickled: bytes, buffers: Sequence[PickleBuffer], places: Sequence[Place]) -> int:
    size = round_up(BODY_AT + len(pickled) + _ENTRY.size * len(buffers))
    for buffer, place in zip(buffers, places, strict=True):
        size += 0 if place else round_up(buffer.raw().nbytes)
    return size


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """In one piece, the C library would bypass the cache, from which the next reader wants it."""
    for at in range(0, len(source), _PIECE_BYTES):
        target[at : at + _PIECE_BYTES] = source[at : at + _PIECE_BYTES]


def write_buffers(
    memory: memoryview, at: int, buffers: Sequence[PickleBuffer], places: Sequence[Place]
) -> None:
    """`at` is where the pickle ends."""
    offset = round_up(at + _ENTRY.size * len(buffers))
    for buffer, place in zip(buffers, places, strict=True):
        length = (content := buffer.raw()).nbytes
        if place:
            _ENTRY.pack_into(memory, at, *place, length)
        else:
            _ENTRY.pack_into(memory, at, IN_MESSAGE, offset, length)
            copy_bytes(memory[offset : offset + length], content)
            offset += round_up(length)
        at += _ENTRY.size


def read_table(memory: memoryview, at: int, count: int) -> Iterator[tuple[int, int, int]]:
    """Each buffer's pool, offset and length. `at` is where the pickle ends."""
    return _ENTRY.iter_unpack(memory[at : at + _ENTRY.size * count])
