"""Joins the rows of several calls, and cuts rows apart. No I/O.

Rows lie in a list, an array, a tensor or a table of pandas.
"""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnburst_shared.contract.types import Shape
from nnburst_shared.objects.nesting import is_numbered, is_table
from nnburst_shared.objects.tensors import is_tensor


def join(parts: Sequence[Any]) -> Any:
    if type(first := parts[0]) is np.ndarray:
        return np.concatenate(parts)
    if type(first) is list:
        return list(itertools.chain.from_iterable(parts))
    if is_tensor(first):
        return sys.modules["torch"].cat(parts)
    return sys.modules["pandas"].concat(parts, ignore_index=all(map(is_numbered, parts)))


def join_padded(parts: Sequence[Any], row_shape: Sequence[int], fill: Any) -> Any:
    first, counts = parts[0], list(map(len, parts))
    shape = sum(counts), *row_shape
    whole = first.new_full(shape, fill) if is_tensor(first) else np.full(shape, fill, first.dtype)
    if not is_tensor(first) and first.dtype.kind in "biu" and (whole.ravel()[:1] != fill).any():
        raise ValueError(f"{fill!r} is no value of {first.dtype}")
    for part, start in zip(parts, starts_of(counts), strict=True):
        cut(whole, start, len(part), part.shape[1:])[...] = part
    return whole


def starts_of(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts[:-1])]


def cut(whole: Any, start: int, count: int, shape: Shape = ()) -> Any:
    """`shape` is that of a row, if it is to be shorter."""
    rows = slice(start, start + count)
    if shape:
        return whole[rows, *map(slice, shape)]
    return whole.iloc[rows] if type(whole) is not np.ndarray and is_table(whole) else whole[rows]


def split(whole: Any, counts: Sequence[int], shapes: Sequence[Shape]) -> list[Any]:
    places = zip(starts_of(counts), counts, shapes, strict=True)
    parts = [cut(whole, *place) for place in places]
    if is_table(whole) and is_numbered(whole):
        return [part.reset_index(drop=True) for part in parts]
    return parts


def take(whole: Any, order: Sequence[int]) -> Any:
    if type(whole) is list:
        return [whole[at] for at in order]
    return whole.iloc[order] if is_table(whole) else whole[order]


def copy(rows: Any) -> Any:
    return rows.clone() if is_tensor(rows) else rows.copy()


def write_back(joined: Any, part: Any) -> None:
    """Gives a call's array or tensor what the batch has written to its copy."""
    if (part != joined).any():
        part[...] = joined
