import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnburst_shared.contract import shapes, wire
from nnburst_shared.contract.channel_messages import decode_invocation
from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.types import (
    Argument,
    ExecutionConfig,
    Hint,
    Interface,
    Invocation,
    Pool,
    TensorSpec,
)
from nnburst_shared.contract.validation import check_invocation

FLOAT = np.dtype("float32")
OPEN = TensorSpec("t", FLOAT, (-1,), ("n",))
INTERFACE = Interface((OPEN, OPEN), (OPEN, TensorSpec("any", FLOAT, None)))
# The same pool under two spellings, and another.
POOLS = Pool("a", 64), Pool("/a", 64), Pool("b", 64)

int64s = st.integers(-2, 70) | st.sampled_from([-(2**63), 2**63 - 1])
wild_arguments = st.none() | st.builds(
    Argument,
    st.integers(-1, 3),
    int64s,
    int64s,
    st.none() | st.lists(int64s, max_size=2).map(tuple),
    int64s,
)


@st.composite
def sound_arguments(draw):
    count = draw(st.integers(1, 4))
    return Argument(draw(st.integers(0, 2)), draw(st.integers(0, 48)), 4 * count, (count,))


def invocation(arguments):
    return Invocation(tuple(arguments[:2]), tuple(arguments[2:]), POOLS, (0, -1, 5))


@given(st.lists(sound_arguments(), min_size=4, max_size=4))
def test_sound_arguments_are_refused_only_if_an_output_overlaps(arguments):
    cells = [
        {(a.pool_index == 2, byte) for byte in range(a.offset, a.offset + a.length)}
        for a in arguments
    ]
    if any(cells[i] & cells[j] for i, j in itertools.combinations(range(4), 2) if j >= 2):
        with pytest.raises(InvalidArgumentError, match="overlaps"):
            check_invocation(INTERFACE, invocation(arguments))
    else:
        checked = check_invocation(INTERFACE, invocation(arguments))
        assert [tensor.argument for tensor in checked.inputs + checked.outputs] == arguments


@given(st.integers(0, 3), wild_arguments)
def test_whatever_is_accepted_lies_within_its_pool(position, wild):
    arguments = [Argument(2, 4 * n, 4, (1,)) for n in range(4)]
    arguments[position] = wild
    try:
        checked = check_invocation(INTERFACE, invocation(arguments))
    except InvalidArgumentError:
        return
    assert len(checked.inputs) == 2
    for _, argument, shape in checked.inputs + checked.outputs:
        assert argument.pool_index in range(3)
        assert 0 <= argument.offset <= argument.offset + argument.length <= 64 - argument.padding
        assert shape is None or 0 <= 4 * math.prod(shape) <= argument.length


@given(
    st.lists(wild_arguments, max_size=5),
    st.lists(st.builds(Hint, st.integers(-(2**31), 2**31 - 1), st.binary()), max_size=3),
    st.booleans(),
)
def test_wire_round_trip(arguments, hints, flag):
    config = ExecutionConfig(flag, 7 if flag else None, tuple(hints))
    original = invocation(arguments)._replace(config=config, growable_outputs=flag)
    assert decode_invocation(wire.encode_invocation(original)) == original


@given(st.data())
def test_damaged_message_is_an_error_or_a_valid_request(data):
    valid = invocation([Argument(0, 4 * n, 4, (1,)) for n in range(4)])
    encoded = bytearray(wire.encode_invocation(valid))
    encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.integers(0, 255))
    try:
        checked = check_invocation(INTERFACE, decode_invocation(bytes(encoded)))
    except Error as error:
        assert error.status.name == "INVALID_ARGUMENT"
    else:
        assert len(checked.inputs) == 2


def test_prediction_needs_one_value_for_each_name():
    assert shapes.predict(OPEN, shapes.named_extents([(OPEN, (3,)), (OPEN, (3,))])) == (3,)
    assert shapes.predict(OPEN, shapes.named_extents([(OPEN, (3,)), (OPEN, (1,))])) is None
    assert shapes.predict(OPEN, {}) is None
