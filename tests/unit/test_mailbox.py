import mmap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnburst_server.worker.channel.end import decode_call
from nnburst_shared.channel import mailbox, polling
from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError
from tests.support.needs import need


def blank():
    return memoryview(mmap.mmap(-1, mailbox.SIZE))


@given(
    st.integers(0, 300),
    st.integers(0, 5),
    st.integers(0, 40)
    | st.sampled_from([limits.MESSAGE_BYTES, limits.MESSAGE_BYTES + 1, 2**32 - 1]),
    st.integers(-3, 2**63 - 1),
)
def test_decoder_gives_a_private_copy_or_refuses(slot, mode, length, deadline):
    memory = blank()
    mailbox.CALL.pack_into(memory, mailbox.CALL_AT, slot, mode, length, deadline)
    if slot < 256 and mode < 4 and length <= limits.MESSAGE_BYTES and deadline >= -1:
        call = decode_call(memory, True)
        memory[:8192] = b"\xff" * 8192
        assert call == (slot, mode, False, deadline, bytes(length))
    else:
        with pytest.raises(InvalidArgumentError):
            decode_call(memory, True)


def test_a_sleeper_is_rung_exactly_once():
    need(polling.is_available(), "the polling extension")
    word = polling.word_at(blank()[:64], True)
    assert not word.publish(1, b"")
    assert not word.mark_asleep(0)
    assert word.mark_asleep(1)
    assert word.read() == 1
    assert [word.publish(2, b""), word.publish(mailbox.SEQUENCE_MASK, b"")] == [True, False]
    assert word.read() == mailbox.SEQUENCE_MASK
