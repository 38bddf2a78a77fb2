"""Changes one field of a protobuf message."""

import math
from contextlib import suppress

from google.protobuf.message import Message

EDGES = [
    0,
    1,
    2,
    3,
    4,
    -1,
    -2,
    33,
    255,
    256,
    65536,
    2**31 - 1,
    -(2**31),
    2**32 - 1,
    2**62,
    2**63 - 1,
]
FLOATS = [0.0, 0.5, 1.0, -1.0, 1e-38, 3e38, math.inf, math.nan]


def mutate(message, chance):
    holder = chance.choice(list(_messages(message)))
    field = chance.choice(holder.DESCRIPTOR.fields)
    value = getattr(holder, field.name)
    with suppress(ValueError, TypeError, AttributeError):  # The field cannot hold that.
        if isinstance(value, Message):
            holder.ClearField(field.name) if chance.randrange(2) else value.SetInParent()
        elif isinstance(value, int | float | str | bytes):
            setattr(holder, field.name, _other(value, chance))
        elif hasattr(value, "extend"):
            _mutate_list(value, chance)


def _mutate_list(items, chance):
    at, action = chance.randrange(len(items) or 1), chance.randrange(4)
    if not items:
        items.add() if hasattr(items, "add") else items.append(chance.choice(EDGES))
    elif action == 0:
        del items[at]
    elif action == 1 or isinstance(items[at], Message):
        items.append(items[at])
    else:
        items[at] = _other(items[at], chance)


def _other(value, chance):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return chance.choice([value + 1, value - 1, chance.randrange(110), chance.choice(EDGES)])
    if isinstance(value, float):
        return chance.choice(FLOATS)
    if isinstance(value, str):
        return chance.choice(["", value * 2, value[1:], "x", "/", "\0", "{", "[]", '{"a": 1}'])
    # Constants are mostly 32-bit words.
    at, word = chance.randrange(len(value) // 4 + 1) * 4, _other(0, chance) % 2**32
    return value[:at] + word.to_bytes(4, "little") + value[at + 4 :]


def _messages(message):
    yield message
    for _, value in message.ListFields():
        for item in value if hasattr(value, "add") else [value]:
            if isinstance(item, Message):
                yield from _messages(item)
