"""Values that must cross between any two environments."""

import datetime
import decimal
from pathlib import Path

import numpy as np


def values():
    grid = np.arange(2400).reshape(20, 30, 4)
    codes = [*"?bBhHiIlLefdgFDG", ">i4", "U3", "S3", "O", "M8[s]", "m8[ms]"]
    arrays = [grid[0, 0].astype(code) for code in codes] + [grid.astype(code) for code in codes]
    record = np.dtype([("a", "i1"), ("b", "f8", (2,)), ("c", "U2")], align=True)
    arrays += [np.ones(3, record), np.ones(3, [("o", "O"), ("n", "i2")]), np.ones(2, "V4")]
    arrays += [np.asfortranarray(grid), grid.transpose(1, 0, 2), grid[::2, ::3], grid[:0]]
    arrays += [np.array(5), np.rec.array(np.ones(3, record)), np.ma.array([1, 2], mask=[0, 1])]
    plain = [None, 1, 2.5, "ü", b"x", {1}, {"a": (1, [2])}, range(3), 1j, Path("a/b")]
    plain += [datetime.datetime(2020, 1, 2), decimal.Decimal("1.5"), record, np.bool_]
    return [*arrays, *(array[0] for array in arrays[: len(codes)]), np.ones(3, record)[0], *plain]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert type(one) is type(other)
        if isinstance(other, np.ndarray | np.generic):
            assert (repr(one.dtype), one.shape) == (repr(other.dtype), other.shape)
        np.testing.assert_equal(one, other)
