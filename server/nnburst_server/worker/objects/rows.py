"""Joins the rows of several calls, and divides their result. No I/O."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnburst_shared.objects.tensors import is_tensor


class Form:
    """What calls of one kind have returned when they ran alone.

    One length proves nothing: a result may have two entries for its two labels, and not for its two
    rows. So a batch is divided only if results of two different lengths have followed the rows.
    """

    def __init__(self) -> None:
        self.fault = ""
        """Why such calls do not batch."""
        self._layout: object = None
        self._counts: set[int] = set()

    def learn(self, result: Any, count: int) -> None:
        layout = _layout(result, count)
        if layout is None:
            self.fault = "gave no result for each row"
        elif self._layout not in (None, layout):
            self.fault = "gave rows whose type or shape varies"
        elif len(self._counts) < 3 or count == 1:
            self._layout = layout
            self._counts.add(count)

    def allows(self, count: int) -> bool:
        """Code often treats a single row apart, as `squeeze` does. So one must have run alone."""
        return not self.fault and (1 in self._counts if count == 1 else bool(self._counts))

    def can_tell(self, total: int) -> bool:
        return self._counts != {total}

    def divide(self, result: Any, counts: Sequence[int]) -> list[Any] | None:
        if _layout(result, sum(counts)) != self._layout:
            self.learn(result, sum(counts))
            return None
        if is_tensor(result):
            result = result.detach().cpu()  # One copy from a GPU, and not one for each call.
        return split(result, counts)


def join(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], list):
        return list(itertools.chain.from_iterable(parts))
    return sys.modules["torch"].cat(parts) if is_tensor(parts[0]) else np.concatenate(parts)


def split(whole: Any, counts: Sequence[int]) -> list[Any]:
    ends = itertools.accumulate(counts)
    return [whole[end - count : end] for count, end in zip(counts, ends, strict=True)]


def write_back(joined: Any, part: Any) -> None:
    """Gives a call's rows what the batch has written to their copy."""
    if part.shape == joined.shape and (part != joined).any():
        part[...] = joined


def _layout(result: Any, count: int) -> object:
    """None unless it has an entry for each row."""
    if type(result) is list:
        return list if len(result) == count else None
    if not (isinstance(result, np.ndarray) or is_tensor(result)) or result.shape[:1] != (count,):
        return None
    is_text = isinstance(result, np.ndarray) and result.dtype.kind in "SU"  # Of any width.
    return type(result), result.dtype.kind if is_text else result.dtype, result.shape[1:]
