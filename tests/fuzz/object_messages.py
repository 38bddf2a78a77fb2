"""A worker reads an object's call within the caller's pools, whatever its header and table say.

The pickle is trusted, so a stand-in for `loads` keeps and changes every buffer, as an object may.
"""

import mmap
from pickle import PickleBuffer

import numpy as np

from nnburst_server.statistics.counters import Counters
from nnburst_server.worker.objects import exchange
from nnburst_shared.objects import messages
from nnburst_shared.objects.messages import (
    BATCH,
    BODY_AT,
    ENTRY,
    FLEETING,
    HEADER,
    IN_MESSAGE,
    PAGE,
    WRITTEN_BACK,
)

_SIZE, _GUARD = 4 * PAGE, b"\xa5" * PAGE
exchange.loads = lambda pickled, buffers: [bytes(pickled), buffers or [], None]
exchange._WORTH_BORROWING_BYTES = 256  # So that a small buffer is read as a large one.
_mappings = [mmap.mmap(-1, _SIZE + 2 * PAGE) for _ in range(4)]
_call, _reply, *_pools = (memoryview(mapping)[PAGE:-PAGE] for mapping in _mappings)
for _mapping in _mappings:
    _mapping[:PAGE] = _mapping[-PAGE:] = _GUARD


def seeds():
    for way in range(8):
        places = [(IN_MESSAGE, 0), (FLEETING, 0), (WRITTEN_BACK, 0), (0, 64), (1, PAGE)]
        size = write_call(b"pickle", [b"a" * 300, b"b", b"cc", b"ddd", b""], places)
        BATCH.pack_into(_call, HEADER.size, 2, 1, way % 6, 0, b"others", b"rows")
        yield bytes([way]) + bytes(_call[:size])


def run(data):
    ways = [bool(int.from_bytes(data[:1]) >> bit & 1) for bit in range(3)]
    _call[:] = data[1 : 1 + _SIZE].ljust(_SIZE, b"\0")
    read_and_answer(ways)
    check_round_trip(data[:2000], ways)
    assert all(mapping[:PAGE] == mapping[-PAGE:] == _GUARD for mapping in _mappings)


def read_and_answer(ways):
    reader = exchange.Exchange(counters := Counters(), _call, _reply, _pools)
    hash(key := reader.read_batch_key())
    assert BATCH.pack(*key) == _call[HEADER.size :][: BATCH.size]
    number, length, count, *_ = exchange.read_header(_call)
    try:
        _, buffers, _ = reader.read_call(length, count, *ways)
    except Exception:  # The performer answers that the call cannot be read.
        buffers = []
    # A count past 64 bits would break `status` for everybody.
    assert counters.bytes_copied + counters.bytes_imported <= count * _SIZE
    for buffer in buffers:
        assert len(buffer) <= _SIZE, "it has memory that the caller did not send"
        np.frombuffer(buffer, np.uint8)[:] ^= 1
    reader.write_reply(number, (messages.VALUE, b"reply", [], None))
    reader.give_back()
    assert HEADER.unpack_from(_reply)[:3] == (number, 5, 0)


def check_round_trip(data, ways):
    pickled, *contents = data.split(b"\xff", 8)
    kinds = IN_MESSAGE, FLEETING, WRITTEN_BACK, 0, 1
    places = [(kinds[len(content) % 5], 2000 * at) for at, content in enumerate(contents)]
    write_call(pickled, contents, places)
    reader = exchange.Exchange(Counters(), _call, _reply, _pools)
    found, buffers, _ = reader.read_call(*exchange.read_header(_call)[1:3], *ways)
    assert [found, *map(bytes, buffers)] == [pickled, *contents]

    reader.write_reply(7, (messages.VALUE, pickled, list(map(PickleBuffer, contents)), None))
    _, length, count, *_ = HEADER.unpack_from(_reply)
    table = messages.read_table(_reply, BODY_AT + length, count)
    assert [_reply[offset:][:size] for _, offset, size in table] == contents
    reader.give_back()
    # What the object has kept no longer follows the caller's memory.
    for memory in _call, *_pools:
        memory[:] = bytes(_SIZE)
    table = zip(buffers, contents, places, strict=True)
    lent = (FLEETING, IN_MESSAGE) if ways[0] else (FLEETING,)
    assert all(bytes(kept) == content for kept, content, at in table if at[0] not in lent)


def write_call(pickled, contents, places):
    """Returns its size."""
    buffers, end = list(map(PickleBuffer, contents)), BODY_AT + len(pickled)
    HEADER.pack_into(_call, 0, 1, len(pickled), len(buffers), messages.CALL, 0, 0)
    _call[BODY_AT:end] = pickled
    messages.write_buffers(_call, end, buffers, places)
    for content, (pool, offset) in zip(contents, places, strict=True):
        if pool >= 0:
            _pools[pool][offset : offset + len(content)] = content
    size = messages.message_size(pickled, buffers, places)
    assert size >= end + ENTRY.size * len(buffers)
    return size
