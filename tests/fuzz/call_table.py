"""The daemon can read a worker's table of calls, whatever a crashing engine has written there."""

import ctypes
import mmap
import os
import struct

from nnburst_server.control import running_calls as calls
from nnburst_shared.channel import mailbox
from nnburst_shared.proto import hal_pb2 as pb

_WRITE = struct.Struct("=BBq")
"""A region, one of its words, and that word's new value."""
_REGIONS = 0, calls._RECORD.size, calls._PLACES_AT, calls._TURNS_AT
_descriptor = calls.create_table()
_memory, _table = mmap.mmap(_descriptor, 0), calls.CallTable(os.dup(_descriptor))
_mailbox = (ctypes.c_uint32 * (mailbox.SIZE // 4))()
_mailbox[mailbox.REQUEST_HEAD.start // 4] = 2  # A call has been posted.
_TICKET = b"t" * mailbox.TICKET_BYTES
calls.limits.BURSTS_PER_WORKER = 64  # A damaged count would make each input read megabytes.


def seeds():
    words = range(calls.LENGTH_AT, calls.LENGTH_AT + 4), (calls.BEGAN_AT, calls.METHOD_AT)
    for value in 0, 3, -1, 2**62:
        yield b"".join(_WRITE.pack(0, word, value) for word in range(3))
        yield from (b"".join(_WRITE.pack(1, word, value) for word in some) for some in words)
        yield _WRITE.pack(2, mailbox.TICKET_BYTES // 8, value) + _WRITE.pack(3, 0, value)


def run(data):
    writes = list(_WRITE.iter_unpack(data[: len(data) - len(data) % _WRITE.size]))
    for start in _REGIONS:
        _memory[start : start + 8 * 256] = bytes(8 * 256)
    check_round_trip(data.decode(errors="surrogateescape"), [value for *_, value in writes])
    for region, word, value in writes:
        struct.pack_into("=q", _memory, _REGIONS[region % 4] + 8 * word, value)
    calls.read_running(_descriptor)
    calls.read_open(_descriptor, os.getpid(), {_TICKET: 0})
    for activity in calls.read_activities(_descriptor, os.getpid(), {}, len(data) % 2).values():
        for method, seconds in activity.running:
            assert pb.RunningCall(method=method, seconds=seconds).seconds >= 0


def check_round_trip(method, numbers):
    shapes = {0: tuple(numbers[:2]), 3: (), 4: tuple(numbers[2:34])}
    record, words = _table.record_of(0), calls.pack_inputs(shapes.items())
    record[0], record[1], record[2] = 1, 2, 3
    record[calls.LENGTH_AT : calls.LENGTH_AT + len(words)] = words
    record[calls.METHOD_AT :] = memoryview(calls.pack_method(method)).cast("q")
    _table.set_place(0, _TICKET, ctypes.addressof(_mailbox))
    assert calls.read_running(_descriptor) == [(1, 2, 3, shapes)]
    [(shown, _)] = calls.read_activities(_descriptor, os.getpid(), {}, 0)[1].running
    assert not method or method.encode(errors="backslashreplace").startswith(shown.encode())
