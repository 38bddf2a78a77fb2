import numpy as np
import pytest

from nnburst._api.coercion import coerce
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import TensorSpec


def coerced(dtype, value):
    return coerce(TensorSpec("x", np.dtype(dtype), None), value)


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("float32", [0.1, 2], [np.float32(0.1), 2]),
        ("float32", [float("inf")], [float("inf")]),
        ("float32", [], []),
        ("int64", np.int32([1]), [1]),
        ("int64", [2.0, 2**62 + 1], [2, 2**62 + 1]),
        ("uint64", [2**64 - 1, 1], [2**64 - 1, 1]),
        ("int8", 5, 5),
        ("bool", [1, 0], [True, False]),
        ("object", np.array([b"a"]), ["a"]),
    ],
)
def test_lossless_values_pass(dtype, value, expected):
    array = coerced(dtype, value)
    assert (array.dtype, array.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", np.zeros(1)),
        ("float32", [np.zeros(1)]),
        ("float32", np.uint8([1])),
        ("float32", [1e300]),
        ("float32", ["1"]),
        ("float32", None),
        ("float32", [[1], [1, 2]]),
        ("float32", [1j]),
        ("float64", np.int64([1])),
        ("int32", np.int64([1])),
        ("int64", np.uint64([1])),
        ("int64", [1.5]),
        ("int64", [float("nan")]),
        ("uint8", [256]),
        ("uint8", [-1]),
        ("bool", [2]),
        ("object", [1]),
        ("object", [b"\xff"]),
        ("object", ["\ud800"]),
    ],
)
def test_anything_else_is_refused(dtype, value):
    with pytest.raises(InvalidArgumentError, match="input 'x' expects"):
        coerced(dtype, value)
