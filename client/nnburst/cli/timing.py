"""Times several ways of doing one thing, side by side."""

import os
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

_ROUNDS = 20
_WARM_UP_SHARE = 0.2


class Latency(NamedTuple):
    median_us: float
    p99_us: float


def compare(
    calls: Mapping[str, Callable[[], object]], seconds: float, gap: float = 0.0
) -> dict[str, Latency]:
    """Gives each call about `seconds`, in alternating rounds, with `gap` seconds between calls."""
    samples: dict[str, list[int]] = {name: [] for name in calls}
    cores = sorted(os.sched_getaffinity(0))
    for round_number in range(_ROUNDS):
        # Cores differ from moment to moment, in a VM by half, so no side keeps one to itself.
        os.sched_setaffinity(0, [cores[round_number % len(cores)]])
        os.sched_setaffinity(0, cores)
        for name, call in calls.items():
            _sample(call, seconds / _ROUNDS * _WARM_UP_SHARE, gap)
            samples[name] += _sample(call, seconds / _ROUNDS, gap)
    return {
        name: Latency(*(np.percentile(times, (50, 99)) / 1000)) for name, times in samples.items()
    }


def _sample(call: Callable[[], object], seconds: float, gap: float) -> list[int]:
    clock = time.perf_counter_ns
    end, times = clock() + seconds * 1e9, []
    while True:
        if gap:
            time.sleep(gap)
        before = clock()
        call()
        after = clock()
        times.append(after - before)
        if after > end:
            return times
