"""The thread that measures the load, and tells each model how many threads its runs get.

It sleeps while there are no calls. A call then sounds its alarm.
"""

import logging
import os
import select
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic, sleep
from typing import Any

from ...backends import Load
from ..channel.end import Channel
from ..handling.handler import Handler
from . import rules
from .demand_table import DemandTable
from .queues import RETIRE_SECONDS
from .scheduler import Scheduler
from .thread_trial import ThreadTrial

_SHORTEST_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.01, 0.1
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Followed:
    model: Handler[Any]
    threads: int
    trial: ThreadTrial | None
    """None if the number of threads is fixed."""
    calls: int = 0
    seconds: float = 0.0


class LoadMonitor:
    def __init__(self, scheduler: Scheduler, budget: int, table: DemandTable) -> None:
        self._scheduler = scheduler
        self._budget = budget
        self._table = table
        self.on_idle: Callable[[], None] = lambda: None
        """Called once when there has been no call for RETIRE_SECONDS."""
        self._lock = threading.Lock()
        self._followed: dict[int, _Followed] = {}
        self._posted: weakref.WeakKeyDictionary[Channel, int] = weakref.WeakKeyDictionary()
        self._busy_seconds = 0.0
        self._ticked_at = monotonic()
        threading.Thread(target=self._run, name="load monitor", daemon=True).start()

    def follow(self, model: Handler[Any], threads: int, is_automatic: bool) -> None:
        trial = ThreadTrial(threads > 1) if is_automatic else None
        with self._lock:
            self._followed[model.number] = _Followed(model, threads, trial)

    def forget(self, number: int) -> None:
        with self._lock:
            self._followed.pop(number, None)

    def has_seen_all_calls(self, channels: Iterable[Channel]) -> bool:
        """Whether their models' `called_at` covers every call that has been posted."""
        return all(c.posted == self._posted.get(c, 0) and not c.has_call() for c in channels)

    def _run(self) -> None:
        alarm = select.poll()
        alarm.register(self._scheduler.monitor_alarm, select.POLLIN)
        while True:
            self._scheduler.sound_alarm_on_call()
            if not self._scheduler.runs_began():
                if not alarm.poll(RETIRE_SECONDS * 1000):
                    self._scheduler.retire_executors()
                    self.on_idle()
                os.eventfd_read(self._scheduler.monitor_alarm)
            self._watch()

    def _watch(self) -> None:
        """Ticks until there are no calls. It ticks faster at first, and after a change."""
        pause, self._ticked_at = _SHORTEST_TICK_SECONDS, monotonic()
        while True:
            sleep(pause)
            with self._lock:
                has_changed = self._tick(callers := self._count_callers())
            self._scheduler.retire_executors()
            if not (callers or has_changed or pause < _LONGEST_TICK_SECONDS):
                return
            pause = _SHORTEST_TICK_SECONDS if has_changed else min(2 * pause, _LONGEST_TICK_SECONDS)

    def _count_callers(self) -> Counter[int]:
        """For each model, its channels that have had a call since the last tick."""
        callers = Counter[int]()
        for channel in self._scheduler.channels.copy().values():
            if (posted := channel.posted) != self._posted.get(channel, 0) or channel.has_call():
                model = channel.burst.handler
                callers[model.number] += 1
                model.counters.called_at = monotonic()
                channel.burst.add_native_counts()
                self._posted[channel] = posted
        return callers

    def _tick(self, callers: Counter[int]) -> bool:
        """Returns whether a model's threads have changed."""
        now = monotonic()
        began = self._scheduler.runs_began()
        # The time of runs that are under way counts now, and is taken back when they have ended.
        under_way = sum(now - time for time in began)
        busy, self._busy_seconds = under_way - self._busy_seconds, under_way
        elapsed, self._ticked_at = now - self._ticked_at, now
        ended = {number: _advance(followed) for number, followed in self._followed.items()}
        for number, (_, seconds) in ended.items():
            at_once = self._followed[number].model.batches_at_once
            busy += min(seconds, at_once * elapsed) if at_once else seconds
        runs = self._table.exchange(min(max(0.0, busy / elapsed), callers.total()))
        share = rules.threads_for_each(self._budget, runs)

        has_changed = False
        for number, followed in self._followed.items():
            threads, gains = followed.threads, followed.threads > 1
            if trial := followed.trial:
                threads = trial.choose(share, share < self._budget, *ended[number])
                gains = trial.uses_threads or not trial.is_decided
            if threads != followed.threads:
                _log.debug("%d threads for each run, with %.1f runs at a time", threads, runs)
                has_changed = True
            followed.threads = threads
            try:
                load = Load(threads, gains, callers[number], min(began, default=now))
                followed.model.follow_load(load)
            except Exception:  # The model goes on with the threads that it has.
                _log.exception("a model could not change its threads")
                followed.trial = None
        return has_changed


def _advance(followed: _Followed) -> tuple[int, float]:
    """Returns the number of runs that have ended since the last time, and their seconds."""
    counters, calls, seconds = followed.model.counters, followed.calls, followed.seconds
    followed.calls, followed.seconds = counters.executions, counters.compute_seconds
    return followed.calls - calls, followed.seconds - seconds
