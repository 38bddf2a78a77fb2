"""The mailbox's layout. No I/O."""

import struct

from ..contract.limits import MESSAGE_BYTES

# Each has a pair of cache lines to itself, since processors fetch lines in pairs.
REQUEST_HEAD = slice(0, 64)
REPLY_HEAD = slice(128, 192)
CLIENT_CPU = slice(4, 8)
HANDS_OFF = slice(24, 28)
POSTED = slice(56, 64)
GIVEN_UP = slice(64, 72)
"""Two words: the latest call that was given up, and the first of an unbroken row of such."""
UPDATED_VERSION = slice(152, 160)
"""That of the latest answer, once the model's weights have been replaced in place."""
STARTED = slice(256, 260)

CALL = struct.Struct("=HHIq")  # slot, mode, length, deadline
CALL_AT = 8
REPLY = struct.Struct("=IIII")  # kind, length, whether the next call should hand off, or not poll
REPLY_AT = 136
REQUEST_BODY_AT = 4096
REPLY_BODY_AT = REQUEST_BODY_AT + MESSAGE_BYTES
SIZE = REPLY_BODY_AT + MESSAGE_BYTES

SLOTS = 256
SEQUENCE_MASK = (1 << 31) - 1
TICKET_BYTES = 16
DOORBELLS = [bytes((low_bits,)) for low_bits in range(256)]

SOCKET_ONLY, HAND_OFF = 0, 2
"""The versions of the channel."""
CHANNEL_NUMBER = struct.Struct("=I")

REPEATED, KEPT, NOT_KEPT, UNBOUND, SHAPES = range(1, 6)
RESHAPED = 0x100
"""Added to the mode of a call that brings its inputs' shapes."""
RUN, RUN_ALONE, COLLECT, CHECK = range(4)
"""A call's modes, as in hal.proto."""
