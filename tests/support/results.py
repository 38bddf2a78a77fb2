"""Compares nested results by their types, shapes and values."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np

from nnburst_shared.objects.tensors import is_tensor


def assert_same(found, expected):
    assert type(found) is type(expected), found
    if is_tensor(found):
        assert (found.dtype, found.requires_grad) == (expected.dtype, False)
        assert_same(found.double().numpy(), expected.detach().cpu().double().numpy())
    elif isinstance(found, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if found.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(found, expected)
    elif hasattr(found, "iloc"):
        assert found.equals(expected) and found.index.names == expected.index.names
    elif isinstance(found, Mapping):
        assert_same(list(found.items()), list(expected.items()))
    elif dataclasses.is_dataclass(found):
        for field in dataclasses.fields(found):
            assert_same(getattr(found, field.name), getattr(expected, field.name))
    elif isinstance(found, SimpleNamespace):
        assert_same(vars(found), vars(expected))
    elif isinstance(found, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected
