"""Reads the declared fields of a large protobuf message, and seeks past the others.

protobuf parses only what is wholly in memory, and nearly all of a model's file is its weights.
"""

import os
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError, Message

_VARINT, LENGTH_DELIMITED, _START_GROUP, _END_GROUP = 0, 2, 3, 4
_FIXED_SIZES = {1: 8, 5: 4}
_PIECE_BYTES = 1 << 20
_MOST_DEPTH = 100


def skim(file: BinaryIO, end: int, message: Message, depth: int = 0) -> None:
    """Merges the bytes from the file's position to `end` into `message`."""
    if depth > _MOST_DEPTH:
        raise DecodeError("the message is nested too deeply")
    pending = file.tell()  # Small fields are left to protobuf, many at a time.
    while end - pending > _PIECE_BYTES and (start := file.tell()) < end:
        number, length = _read_field_head(file)
        if (field_end := file.tell() + length) > end:
            raise DecodeError("a field runs past the end of its message")
        field = message.DESCRIPTOR.fields_by_number.get(number)
        if length > _PIECE_BYTES and (not field or field.message_type):
            _merge(file, pending, start, message)
            pending = field_end
            if field:
                file.seek(field_end - length)
                value: Any = getattr(message, field.name)
                skim(file, field_end, value.add() if hasattr(value, "add") else value, depth + 1)
        elif field_end - pending > _PIECE_BYTES:
            _merge(file, pending, field_end, message)
            pending = field_end
        file.seek(field_end)
    _merge(file, pending, end, message)


def _merge(file: BinaryIO, start: int, end: int, message: Message) -> None:
    file.seek(start)
    piece = type(message).FromString(file.read(end - start))
    piece.DiscardUnknownFields()
    message.MergeFromString(piece.SerializeToString())


def _read_field_head(file: BinaryIO) -> tuple[int, int]:
    """Returns a field's number, and how many of its bytes are still unread."""
    number, wire_type = divmod(read_varint(file), 8)
    return number, read_length(file, wire_type)


def read_length(file: BinaryIO, wire_type: int) -> int:
    """After a field's tag: reads a length or a number, and returns how many bytes are left."""
    if wire_type == LENGTH_DELIMITED:
        return read_varint(file)
    if wire_type == _VARINT:
        read_varint(file)
        return 0
    if wire_type == _START_GROUP:
        _skip_group(file)
        return 0
    if wire_type not in _FIXED_SIZES:
        raise DecodeError(f"no field has the wire type {wire_type}")
    return _FIXED_SIZES[wire_type]


def _skip_group(file: BinaryIO) -> None:
    """ONNX has no groups, but the engine passes over one as an unknown field."""
    depth, start, size = 1, file.tell(), file.seek(0, os.SEEK_END)
    file.seek(start)
    while depth:
        wire_type = read_varint(file) % 8
        if wire_type in (_START_GROUP, _END_GROUP):
            depth += 1 if wire_type == _START_GROUP else -1
        else:
            length = read_length(file, wire_type)
            file.seek(min(file.tell() + length, size))


def read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number has no end")
