"""A request that passes validation lies within its pools, and survives encoding."""

from nnburst_shared.contract import validation, wire
from nnburst_shared.contract.channel_messages import decode_invocation
from nnburst_shared.contract.types import (
    Argument,
    ExecutionConfig,
    ExtensionPrefix,
    Hint,
    Invocation,
    Pool,
)
from nnburst_shared.proto import hal_pb2 as pb

from .interfaces import INTERFACE

MESSAGE = pb.Invocation


def seeds():
    x, text, open_rank = (
        Argument(0, 0, 8, (1, 2), 56),
        Argument(0, 64, 9, (1,)),
        Argument(0, 128, 8, ()),
    )
    outputs = Argument(1, 0, 8, (1, 2)), Argument(1, 64, 16)
    pools, tokens = (Pool("a", 256), Pool("/b", 256)), (0, -1)
    config = ExecutionConfig(True, 5, (Hint(1, b"x"),), (ExtensionPrefix("a.b", 1),))
    for inputs in (x, None, None, None), (x, text, open_rank, Argument(0, 200, 1)):
        for flag in False, True:
            invocation = Invocation(inputs, outputs, pools, tokens, config, flag, flag)
            validation.check_invocation(INTERFACE, invocation)
            yield wire.encode_invocation(invocation)


def run(data):
    invocation = decode_invocation(data)
    request = check(invocation)
    assert decode_invocation(wire.encode_invocation(invocation)) == invocation
    longer = [(*(extent + 1 for extent in t.shape[:1]), *t.shape[1:]) for t in request.inputs]
    check(validation.reshape(INTERFACE, invocation, longer))


def check(invocation):
    request = validation.check_invocation(INTERFACE, invocation)
    for _, argument, shape in *request.inputs, *request.outputs:
        end = argument.offset + argument.length + argument.padding
        assert 0 <= argument.offset <= end <= invocation.pools[argument.pool_index].size
        assert shape is None or min(shape, default=0) >= 0
    return request
