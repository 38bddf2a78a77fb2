"""Histograms of durations, with four buckets for each doubling. native/call.c has the same."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

BUCKETS = 128
_UNIT_SECONDS = 64e-9


def start_of(bucket: int) -> float:
    """The shortest duration in it, in seconds."""
    units = bucket if bucket < 4 else (4 + bucket % 4) << (bucket // 4 - 1)
    return units * _UNIT_SECONDS


bucket_of = partial(bisect_right, [start_of(bucket) for bucket in range(1, BUCKETS)])
"""Of a duration in seconds."""


def quantile(counts: Sequence[int], share: float) -> float:
    """The middle of its bucket, which is within an eighth of it. 0 if nothing was counted."""
    rank = share * sum(counts)
    bucket = next(bucket for bucket, total in enumerate(accumulate(counts)) if total >= rank)
    return (start_of(bucket) + start_of(bucket + 1)) / 2 if rank else 0.0
