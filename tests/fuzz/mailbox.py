"""Clients write anything to their mailboxes and the board. loop_harness.c has the script's form."""

import ctypes
import mmap
import os
import struct
from contextlib import suppress

from nnburst_server.worker.channel.end import decode_call
from nnburst_shared.channel import mailbox, packed_shapes

_harness = ctypes.CDLL(os.environ["LOOP_LIBRARY"])
_harness.run_script.argtypes = ctypes.c_char_p, ctypes.c_size_t
_memory = memoryview(mmap.mmap(-1, mailbox.SIZE))
WRITE_HEAD, WRITE_BODY, WRITE_BOARD, POST, POST_SHAPES, CANCEL, SERVE = range(7)


def step(action, channel, place=0, value=0):
    return struct.pack("=BBHq", action, channel, place, value)


def seeds():
    for slot in range(4):
        shapes = [step(WRITE_BODY, 0, at, word) for at, word in enumerate((2, 3, 2, 1, 3))]
        posts = [step(POST_SHAPES, 0, slot, 40), step(POST, 1, slot), step(POST, 2, slot)]
        yield b"".join([*shapes, *posts, step(SERVE, 0), *posts, step(CANCEL, 1)])
    yield step(POST, 0) + step(WRITE_HEAD, 0, 8, -1) + step(WRITE_BOARD, 0, 514, -1)


def run(data):
    _harness.run_script(data, len(data))
    # What the loop declines, Python reads.
    _memory[mailbox.CALL_AT : mailbox.CALL_AT + 16] = data[:16].ljust(16, b"\0")
    _memory[mailbox.REQUEST_BODY_AT : mailbox.REQUEST_BODY_AT + len(data)] = data
    *_, body = decode_call(_memory, may_reshape=True)
    with suppress(ValueError):
        assert packed_shapes.pack_inputs(packed_shapes.unpack_inputs(body[:512])) == body[:512]
