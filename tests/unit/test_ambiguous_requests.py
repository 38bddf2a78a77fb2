"""Requests that a worker once read in another way than protobuf does."""

import pytest

from nnburst_shared.contract.channel_messages import decode_invocation
from nnburst_shared.contract.errors import InvalidArgumentError


def test_packed_tokens_before_unpacked_ones_are_not_put_behind_them():
    with pytest.raises(InvalidArgumentError, match="not an Invocation"):
        decode_invocation(b"\x12\x01\x01" + b"\x10\x02")


def test_a_pool_that_is_followed_by_the_token_zero_is_not_used():
    with pytest.raises(InvalidArgumentError, match="not both"):
        decode_invocation(b"\x0a\x09\x1a\x07" + b"\x0a\x03\x0a\x01a" + b"\x10\x00")
