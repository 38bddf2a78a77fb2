"""The worker's own reading and writing of messages, against the protobuf package."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnburst_shared.channel import mailbox
from nnburst_shared.contract import errors, wire
from nnburst_shared.contract.channel_messages import decode_invocation, encode_reply
from nnburst_shared.contract.types import (
    Argument,
    ExecutionConfig,
    ExecutionResult,
    ExtensionPrefix,
    Invocation,
    OutputShape,
    Pool,
    Timing,
)
from nnburst_shared.proto import hal_pb2 as pb

int64s = st.integers(-(2**63), 2**63 - 1)
shapes = st.lists(st.builds(OutputShape, st.lists(int64s).map(tuple), st.booleans(), int64s))
REQUEST = Invocation(
    (Argument(1, 2**40, 300, (3, 0, 2**33), 7), None),
    (Argument(-5, dimensions=()),),
    (Pool("pöol", 2**35), Pool("", 0, 9)),
    (-1, 400),
    ExecutionConfig(True, 0, (), (ExtensionPrefix("an.extension", 3),)),
    reshapable_inputs=True,
)


@given(shapes, st.builds(Timing, int64s, int64s), int64s)
def test_a_result_is_written_as_protobuf_writes_it(output_shapes, timing, version):
    result = ExecutionResult(tuple(output_shapes), timing)
    assert encode_reply(result, version) == wire.encode_result(result, version).SerializeToString()


@pytest.mark.parametrize(
    "error",
    [
        errors.InvalidArgumentError("ü\udcff" * 9000),
        errors.DeadObjectError("gone"),
        errors.OutputInsufficientSizeError("", output_shapes=(OutputShape((9,), False, 36),)),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_failure_is_written_as_protobuf_writes_it(error):
    assert encode_reply(error, 0) == wire.encode_failure(error).SerializeToString()


def test_other_spellings_of_a_request_mean_the_same():
    message = pb.Invocation.FromString(wire.encode_invocation(REQUEST))
    outputs = pb.Invocation(request=pb.Request(outputs=message.request.outputs))
    message.request.ClearField("outputs")
    message.ClearField("memory_identifier_tokens")
    unpacked_tokens = b"\x10" + b"\xff" * 9 + b"\x01" + b"\x10\x90\x03"
    unknown_fields = b"\x78\x05" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + b"\xfa\x01\x01x"
    encoded = message.SerializeToString() + unknown_fields + unpacked_tokens
    encoded += outputs.SerializeToString()
    assert decode_invocation(pb.Invocation.FromString(encoded).SerializeToString()) == REQUEST
    assert decode_invocation(encoded) == REQUEST


@pytest.mark.parametrize("encoded", [b"\x0a\x05ab", b"\x10" + b"\xff" * 11, b"\x0b", b"\x00\x00"])
def test_bytes_that_are_no_message_are_refused(encoded):
    with pytest.raises(errors.InvalidArgumentError, match="not an Invocation"):
        decode_invocation(encoded)


def test_the_modes_are_those_of_the_contract():
    assert all(getattr(mailbox, name) == number for name, number in pb.ExecutionMode.items())
