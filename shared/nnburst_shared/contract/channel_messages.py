"""The two messages of hal.proto that a worker reads and writes, without the protobuf package.

A shared object's worker may run in an environment that lacks that package, or has another version.
"""

from collections.abc import Iterable
from typing import Any

from . import limits
from .errors import Error, ErrorStatus, InvalidArgumentError, OutputInsufficientSizeError
from .types import (
    Argument,
    ExecutionConfig,
    ExecutionResult,
    ExtensionPrefix,
    Hint,
    Invocation,
    Pool,
)

_NUMBER, _FIXED_64, _BYTES, _FIXED_32 = 0, 1, 2, 5
_LONGEST_TEXT = 8192
_ONE_BYTE = [bytes([number]) for number in range(128)]


def encode_text(text: str) -> str:
    # Paths that are not UTF-8 hold surrogates, which protobuf refuses.
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


def status_code(error: Error) -> int:
    """DEAD_OBJECT is never sent, since only the receiver can find that a peer has died."""
    is_sendable = error.status != ErrorStatus.DEAD_OBJECT
    return int(error.status if is_sendable else ErrorStatus.GENERAL_FAILURE)


def decode_invocation(encoded: bytes) -> Invocation:
    try:
        message = _Message(encoded)
        request, config = message.part(1), message.part(3)
        inputs, outputs = (tuple(map(_argument, request.parts(side))) for side in (1, 2))
        pools, tokens = tuple(map(_pool, request.parts(3))), message.numbers(2)
        hints = tuple(Hint(hint.int32(1), hint.blob(2)) for hint in config.parts(3))
        prefixes = tuple(ExtensionPrefix(p.blob(1).decode(), p.int32(2)) for p in config.parts(4))
    except (IndexError, UnicodeDecodeError):
        raise InvalidArgumentError("the request is not an Invocation message") from None
    if (timeout := config.int64(2, -1)) < -1:
        raise InvalidArgumentError(f"a loop timeout is -1 or more, not {timeout}")
    limit = None if timeout == -1 else min(timeout, limits.LOOP_TIMEOUT_NS)
    settings = ExecutionConfig(bool(config.int64(1)), limit, hints, prefixes)
    flags = bool(request.int64(4)), bool(request.int64(5))
    return Invocation(inputs, outputs, pools, tokens, settings, *flags)


def encode_reply(outcome: ExecutionResult | Error, version: int) -> bytes:
    """An ExecutionReply."""
    status = b""
    if isinstance(outcome, OutputInsufficientSizeError):
        outcome = ExecutionResult(outcome.output_shapes)
    elif isinstance(outcome, Error):
        text = encode_text(str(outcome)).encode()
        status = _with_bytes(1, _with_number(1, status_code(outcome)) + _with_bytes(2, text))
        outcome = ExecutionResult(())
    shapes, (on_device, in_driver) = outcome
    pieces = [status, _with_number(2, all(shape.is_sufficient for shape in shapes))]
    for dimensions, is_sufficient, length in shapes:
        extents = _with_bytes(1, _varints(dimensions)) if dimensions else b""
        room = _with_number(2, is_sufficient) + _with_number(3, length)
        pieces.append(_with_bytes(3, extents + room))
    pieces.append(_with_bytes(4, _with_number(1, on_device) + _with_number(2, in_driver)))
    return b"".join(pieces) + _with_number(5, version)


class _Message(dict[int, list[Any]]):
    """Each tag's values. Bytes that are no message raise IndexError."""

    __slots__ = ()

    def __init__(self, encoded: bytes) -> None:
        at, end = 0, len(encoded)
        while at < end:
            tag, at = _read_varint(encoded, at)
            value: int | bytes
            if (kind := tag & 7) == _NUMBER:
                value, at = _read_varint(encoded, at)
            elif kind == _BYTES:
                size, start = _read_varint(encoded, at)
                value = encoded[start : (at := start + size % 2**64)]
            elif kind in (_FIXED_64, _FIXED_32):
                value, at = 0, at + (8 if kind == _FIXED_64 else 4)
            else:
                raise IndexError
            if at > end or tag < 8:
                raise IndexError
            self.setdefault(tag, []).append(value)

    def int64(self, field: int, default: int = 0) -> int:
        return values[-1] if (values := self.get(field << 3)) else default

    def int32(self, field: int) -> int:
        return (self.int64(field) + 2**31) % 2**32 - 2**31

    def blob(self, field: int) -> bytes:
        return values[-1] if (values := self.get(field << 3 | _BYTES)) else b""

    def has_part(self, field: int) -> bool:
        return field << 3 | _BYTES in self

    def part(self, field: int) -> "_Message":
        """A message that is given twice is merged."""
        return _Message(b"".join(self.get(field << 3 | _BYTES, ())))

    def parts(self, field: int) -> Iterable["_Message"]:
        return map(_Message, self.get(field << 3 | _BYTES, ()))

    def numbers(self, field: int) -> tuple[int, ...]:
        """They may be packed or not. A mixture is refused, since its order is not kept."""
        if (found := list(self.get(field << 3, ()))) and self.has_part(field):
            raise IndexError
        for packed in self.get(field << 3 | _BYTES, ()):
            at = 0
            while at < len(packed):
                number, at = _read_varint(packed, at)
                found.append(number)
        return tuple(found)


def _argument(message: _Message) -> Argument | None:
    at, shape = message.part(2), message.part(3).numbers(1) if message.has_part(3) else None
    argument = Argument(at.int32(1), at.int64(2), at.int64(3), shape, at.int64(4))
    if not message.int64(1):
        return argument
    if any(argument):
        raise InvalidArgumentError("an argument without a value has a location or dimensions")
    return None


def _pool(message: _Message) -> Pool:
    memory, token = message.part(1), message.int32(2)
    if 2 << 3 in message and message.has_part(1):
        raise InvalidArgumentError("a pool is either shared memory or a buffer's token, not both")
    return Pool(memory.blob(1).decode(), memory.int64(2), token)


def _read_varint(encoded: bytes, at: int) -> tuple[int, int]:
    """As a signed number of 64 bits, with the place after it."""
    if (number := encoded[at]) < 128:
        return number, at + 1
    number &= 127
    for shift in range(7, 70, 7):
        number |= ((byte := encoded[at := at + 1]) & 127) << shift
        if byte < 128:
            return (number + 2**63) % 2**64 - 2**63, at + 1
    raise IndexError


def _varints(numbers: Iterable[int]) -> bytes:
    return b"".join(map(_varint, numbers))


def _varint(number: int) -> bytes:
    if 0 <= number < 128:
        return _ONE_BYTE[number]
    if number == -1:  # Most replies have it twice, for times that were not measured.
        return b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"
    number, encoded = int(number) % 2**64, bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes(encoded) + _ONE_BYTE[number]


def _with_number(field: int, number: int) -> bytes:
    return _ONE_BYTE[field << 3] + _varint(int(number)) if number else b""


def _with_bytes(field: int, content: bytes) -> bytes:
    return _ONE_BYTE[field << 3 | _BYTES] + _varint(len(content)) + content
