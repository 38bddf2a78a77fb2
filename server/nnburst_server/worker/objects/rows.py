"""Joins the rows of several calls, and divides their result. No I/O."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnburst_shared.objects.tensors import is_tensor


def join(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], list):
        return list(itertools.chain.from_iterable(parts))
    return sys.modules["torch"].cat(parts) if is_tensor(parts[0]) else np.concatenate(parts)


def divide(result: Any, counts: Sequence[int]) -> list[Any] | None:
    """None unless the result has one row for each row of the calls."""
    is_array = (isinstance(result, np.ndarray) or is_tensor(result)) and result.ndim
    if not (is_array or type(result) is list) or len(result) != sum(counts):
        return None
    if is_tensor(result):
        result = result.detach().cpu()  # One copy from a GPU, and not one for each call.
    ends = itertools.accumulate(counts)
    return [result[end - count : end] for count, end in zip(counts, ends, strict=True)]
