"""How a large call is cut into pieces, between which other calls run. No I/O."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from . import rows

_LEAST_ROWS, _LEAST_LAST_ROWS = 2, 4
_LEAST_SECONDS = 0.02
# A piece lasts this many times as long as the quickest call, so calling costs a tenth at most.
_TIMES_THE_QUICKEST = 10
_MOST_GROWTH = 8
_MOST_FIELDS = 8


class Pace:
    """How long calls of one kind take. A row weighs as much as its texts are long, or else 1."""

    def __init__(self) -> None:
        self._timings = self._most_rows = 0
        self._quickest = math.inf
        self._weight_a_second = 0.0

    def note(self, count: int, weight: int, seconds: float, is_piece: bool) -> None:
        self._timings += 1
        self._most_rows = max(self._most_rows, count)
        self._quickest = min(self._quickest, seconds)
        if is_piece or self._timings <= 2:  # A small call's time is mostly that of calling.
            self._weight_a_second = weight / max(seconds, 1e-9)

    def next_count(self, sums: Sequence[int], start: int) -> int:
        """`sums` has the weight of the rows before each row, and then of all."""
        if self._timings < 2:  # The first call of all is often slow.
            count = _LEAST_ROWS + self._timings
        else:
            seconds = max(_LEAST_SECONDS, _TIMES_THE_QUICKEST * self._quickest)
            end = bisect.bisect(sums, sums[start] + seconds * self._weight_a_second) - 1
            count = max(_LEAST_ROWS, min(end - start, _MOST_GROWTH * self._most_rows))
        left = len(sums) - 1 - start
        return count if left - count >= _LEAST_LAST_ROWS else left


class Pieces:
    """Short texts come first, so that each piece has texts of like length."""

    def __init__(self, leaves: Sequence[Any], pace: Pace, keeps_order: bool) -> None:
        self._leaves, self._pace = leaves, pace
        self._order: Any = None
        self._sums: Sequence[int] = range(len(leaves[0]) + 1)
        if weights := weights_of(leaves):
            if not keeps_order and min(weights) < max(weights):
                self._order = sorted(range(len(weights)), key=weights.__getitem__)
                weights.sort()
            self._sums = [0, *itertools.accumulate(weights)]

    def __iter__(self) -> Iterator[tuple[list[Any], int]]:
        """Each piece's leaves and weight. Its size follows what the pace knows by then."""
        start, order, sums = 0, self._order, self._sums
        while start < len(sums) - 1:
            end = start + (count := self._pace.next_count(sums, start))
            if order:
                leaves = [rows.take(leaf, order[start:end]) for leaf in self._leaves]
            else:
                leaves = [rows.cut(leaf, start, count) for leaf in self._leaves]
            yield leaves, sums[end] - sums[start]
            start = end

    @property
    def is_one(self) -> bool:
        return self._pace.next_count(self._sums, 0) == len(self._sums) - 1

    def join(self, results: Sequence[Sequence[Any]]) -> list[Any]:
        """Takes the leaves of each piece's result."""
        leaves = list(map(rows.join, zip(*results, strict=True)))
        places = self._order and np.argsort(self._order).tolist()
        return [rows.take(leaf, places) for leaf in leaves] if places else leaves


def weights_of(leaves: Sequence[Any]) -> list[int]:
    """Empty if all rows weigh 1."""
    texts = [leaf for leaf in leaves if type(leaf) is list or _holds_texts(leaf)]
    return [1 + sum(map(_length, row)) for row in zip(*texts, strict=True)]


def _holds_texts(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and leaf.ndim == 1 and leaf.dtype.kind in "OSU"


def _length(item: Any, depth: int = 0) -> int:
    """Of a text, a pair of texts, a list of tokens or messages, or a sound."""
    if isinstance(item, str | bytes):
        return len(item)
    if type(item) not in (list, tuple, dict) or depth > 1:
        return int(item.size) if type(item) is np.ndarray else 1
    if len(item) > _MOST_FIELDS:
        return len(item)
    return sum(_length(part, depth + 1) for part in (item.values() if type(item) is dict else item))
