"""Finds out by trial whether a model's runs gain from several threads. No I/O.

Small runs lose by them: waking the threads costs more than they save, and the run cannot stay on
its caller's core.
"""

_SURELY_SMALL_SECONDS = 100e-6
_SURELY_LARGE_SECONDS = 5e-3
# Shorter runs that overlap lose more by waiting for one another's threads than they gain.
_LARGE_ENOUGH_TO_SHARE_SECONDS = 2e-3
_LEAST_GAIN_SECONDS = 50e-6
_LEAST_GAIN = 0.15
_CALLS_TO_JUDGE = 8
# Threads also lose a trial if other work had the cores just then. So runs that are long enough to
# be unharmed by a trial get more of them, at growing intervals of their running time.
_LARGE_ENOUGH_TO_RETRY_SECONDS = 500e-6
_FIRST_RETRY_SECONDS, _RETRY_GROWTH = 0.1, 4


class ThreadTrial:
    def __init__(self, starts_with_threads: bool) -> None:
        self.uses_threads = starts_with_threads
        """What the model should do while there are cores to spare."""
        self.is_decided = False
        self._run_seconds: dict[bool, float] = {}
        """The mean of a run with threads, and of one without."""
        self._calls, self._seconds = 0, 0.0
        self._untimed_calls = 0
        self._is_warm = self._was_crowded = False
        self._crowded_seconds = 0.0
        self._seconds_without_threads, self._next_retry = 0.0, _FIRST_RETRY_SECONDS

    def choose(self, share: int, is_crowded: bool, calls: int, seconds: float) -> int:
        """Takes the runs that have ended since the last time, and returns the threads for a run."""
        # A run is counted before its reply and timed after it, so its time may come a tick later.
        calls += self._untimed_calls
        calls, self._untimed_calls = (calls, 0) if seconds else (0, calls)
        if is_crowded or self._was_crowded:  # Their times say little about a lone run's.
            self._calls, self._seconds, self._is_warm = 0, 0.0, False
            self._crowded_seconds = seconds / calls if calls else self._crowded_seconds
            if 0 < self._crowded_seconds < _SURELY_SMALL_SECONDS and not self.is_decided:
                self._decide(False)
            elif self._crowded_seconds > _SURELY_LARGE_SECONDS and not self.uses_threads:
                self._decide(True)
        else:
            self._observe(calls, seconds)
        self._was_crowded = is_crowded
        is_too_short = is_crowded and 0 < self._crowded_seconds < _LARGE_ENOUGH_TO_SHARE_SECONDS
        return share if self.uses_threads and not is_too_short else 1

    def _observe(self, calls: int, seconds: float) -> None:
        self._calls += calls
        self._seconds += seconds
        if not self._calls:
            return
        mean = self._seconds / self._calls
        if mean < _SURELY_SMALL_SECONDS and not self._run_seconds.get(False):
            self._decide(False)
        elif mean > _SURELY_LARGE_SECONDS and (self._is_warm or not self.uses_threads):
            self._decide(True)
        elif not self._is_warm:  # The first runs after a change are slower than the rest.
            self._is_warm = True
        elif self._calls >= _CALLS_TO_JUDGE:
            self._compare(mean)
        else:
            return
        self._calls, self._seconds = 0, 0.0

    def _compare(self, mean: float) -> None:
        earlier = self._run_seconds.get(self.uses_threads)
        if earlier and earlier / 2 < mean < 2 * earlier and not self._is_retry_due(mean):
            return
        if earlier:  # The other way's time is out of date too.
            self._run_seconds.clear()
        self._run_seconds[self.uses_threads] = mean
        if len(self._run_seconds) == 1:
            self._switch(not self.uses_threads, is_decided=False)
            return
        with_threads, without = self._run_seconds[True], self._run_seconds[False]
        gains = without - with_threads > max(_LEAST_GAIN_SECONDS, _LEAST_GAIN * without)
        if gains:
            self._next_retry = _FIRST_RETRY_SECONDS
        self._switch(gains, is_decided=True)

    def _is_retry_due(self, mean: float) -> bool:
        if not self.uses_threads and mean > _LARGE_ENOUGH_TO_RETRY_SECONDS:
            self._seconds_without_threads += self._seconds
        if self._seconds_without_threads < self._next_retry:
            return False
        self._seconds_without_threads, self._next_retry = 0.0, _RETRY_GROWTH * self._next_retry
        return True

    def _decide(self, uses_threads: bool) -> None:
        self._run_seconds.clear()
        self._switch(uses_threads, is_decided=True)

    def _switch(self, uses_threads: bool, is_decided: bool) -> None:
        self._is_warm &= uses_threads == self.uses_threads
        self.uses_threads, self.is_decided = uses_threads, is_decided
