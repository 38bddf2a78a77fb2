"""A worker reads a request, and writes a reply, as the protobuf package does."""

from contextlib import suppress

from google.protobuf.message import DecodeError

from nnburst_shared.contract import limits, wire
from nnburst_shared.contract.channel_messages import decode_invocation, encode_reply
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import (
    Argument,
    ExecutionConfig,
    ExecutionResult,
    ExtensionPrefix,
    Hint,
    Invocation,
    OutputShape,
    Pool,
    Timing,
)
from nnburst_shared.proto import hal_pb2 as pb

from . import requests
from .checks import accepted

MESSAGE = pb.Invocation


def seeds():
    yield from (encoded := list(requests.seeds()))
    # Other spellings: a message in two halves, numbers that are not packed, and unknown fields.
    yield encoded[0] + encoded[-1]
    yield b"\x10\x05\x10\x90\x03" + b"\x78\x05\x79" + bytes(8) + b"\x7d" + bytes(4)
    yield b"\x0a\x09\x1a\x07\x0a\x03\x0a\x01a\x10\x01"  # A pool that is of both kinds.
    yield MESSAGE(request=pb.Request(pools=[pb.RequestMemoryPool(token=3)])).SerializeToString()


def run(data):
    error = InvalidArgumentError(data.decode(errors="surrogateescape"))
    assert pb.ExecutionReply.FromString(encode_reply(error, 0)) == wire.encode_failure(error)
    ours = None
    with suppress(InvalidArgumentError):
        ours = decode_invocation(data)
    try:
        message = MESSAGE.FromString(data)
    except DecodeError:
        return
    expected = converted(message)
    # An odd spelling may be refused, but it must not mean something else.
    assert ours in (None, expected), f"{ours} instead of {expected}"
    if expected:
        message.DiscardUnknownFields()
        with accepted():
            assert decode_invocation(message.SerializeToString()) == expected
        check_reply(expected)


def converted(message):
    """None if it breaks a rule of hal.proto."""
    request, config = message.request, message.config
    is_empty = all(
        not any(_located(argument))
        for argument in (*request.inputs, *request.outputs)
        if argument.has_no_value
    )
    if (timeout := wire.loop_timeout_of(config)) < -1 or not is_empty:
        return None
    return Invocation(
        tuple(None if entry.has_no_value else _located(entry) for entry in request.inputs),
        tuple(None if entry.has_no_value else _located(entry) for entry in request.outputs),
        tuple(Pool(entry.pool.name, entry.pool.size, entry.token) for entry in request.pools),
        tuple(message.memory_identifier_tokens),
        ExecutionConfig(
            config.measure_timing,
            None if timeout == -1 else min(timeout, limits.LOOP_TIMEOUT_NS),
            tuple(Hint(hint.token, hint.value) for hint in config.execution_hints),
            tuple(ExtensionPrefix(p.name, p.prefix) for p in config.extension_name_to_prefix),
        ),
        request.growable_outputs,
        request.reshapable_inputs,
    )


def _located(argument):
    at, shape = argument.location, argument.dimensions
    [extents] = (getattr(shape, field.name) for field in shape.DESCRIPTOR.fields)
    dimensions = tuple(extents) if argument.HasField("dimensions") else None
    return Argument(at.pool_index, at.offset, at.length, dimensions, at.padding)


def check_reply(invocation):
    """It is made of the request's numbers."""
    given = filter(None, (*invocation.inputs, *invocation.outputs))
    shapes = tuple(OutputShape(a.dimensions or (), not a.offset, a.length) for a in given)
    *times, version = (*invocation.tokens, -1, -1, 0)[:3]
    result = ExecutionResult(shapes, Timing(*times))
    assert encode_reply(result, version) == wire.encode_result(result, version).SerializeToString()
