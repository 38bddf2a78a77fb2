import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnburst.hal._relocation import relocate
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Argument, TensorSpec

SPEC = TensorSpec("t", np.dtype("int16"), None)
arrays = st.lists(st.integers(0, 9), max_size=3).map(lambda shape: np.zeros(shape, np.int16))
arguments = st.lists(st.none() | st.just(Argument(0, 8, 2)) | arrays, max_size=8)


@given(arguments)
def test_private_arguments_tile_the_new_pool_in_order(given_arguments):
    placed, moves, size = relocate("input", [SPEC] * len(given_arguments), given_arguments, 1, 1)
    end, expected_moves = 0, []
    for position, (before, after) in enumerate(zip(given_arguments, placed, strict=True)):
        if isinstance(before, np.ndarray):
            assert after[:4] == (1, end, before.nbytes, before.shape)
            assert (after.length + after.padding) % 64 == 0
            assert 0 <= after.padding <= 64
            expected_moves.append((position, end))
            end += after.length + after.padding
        else:
            assert after is before
    assert size == end
    assert [(move.position, move.offset) for move in moves] == expected_moves


@pytest.mark.parametrize(
    ("given_arguments", "message"),
    [
        ([], "expected 1 outputs, got 0"),
        ([b"ab"], "read-only"),
        ([np.zeros(1)], "expects int16, got float64"),
        ([[1]], "not list"),
        ([Argument(1, 0, 2)], "there are 1 pools"),
    ],
)
def test_refusals(given_arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        relocate("output", [SPEC], given_arguments, 1, 1)
