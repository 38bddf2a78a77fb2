"""Finds a free replica for a call. Callers that find none wait their turn, in all processes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from nnburst_shared.contract.errors import MissedDeadlineError, NameChangedError
from nnburst_shared.objects.occupancy import ALIVE, CHOSEN, QUEUE, RUNNING, Occupancy
from nnburst_shared.system import forking
from nnburst_shared.system.background import BackgroundJob
from nnburst_shared.system.clock import seconds_left

from .resilient_object import ResilientObject

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 50e-6, 2e-3
# A replica that idles for this long was chosen, or is awaited, by a caller that is suspended.
_UNUSED_SECONDS = 0.1
_RETRY_SECONDS = 1.0


class Replicas:
    def __init__(self, objects: Sequence[ResilientObject]) -> None:
        self.objects = objects
        self._jobs: dict[int, BackgroundJob] = {}
        forking.watch(self)

    def open(self, index: int) -> Occupancy | None:
        """None for one that is not there now. It is then brought back in the background."""
        shared = self.objects[index]
        shared.check_open()
        if prepared := shared.current:
            if not prepared.engine_facts["occupancy"]:
                raise NameChangedError("the object has one replica now; call share again")
            with suppress(FileNotFoundError):
                occupancy = Occupancy(prepared.engine_facts["occupancy"])
                if occupancy.is_taken(ALIVE):
                    return occupancy
                occupancy.close()
        if index not in self._jobs:
            self._jobs[index] = BackgroundJob(partial(shared.prepared, None, prepared))
        return None

    def clear_finished(self, is_any_there: bool) -> None:
        """Raises if no replica is there, and none could be brought back."""
        jobs = self._jobs.copy()
        finished = {index: job for index, job in jobs.items() if job.is_done}
        failed = [job for job in finished.values() if job.has_failed]
        is_hopeless = not is_any_there and len(failed) == len(self.objects)
        for index, job in finished.items():
            if (
                is_hopeless
                or not job.has_failed
                or job.ended_at + _RETRY_SECONDS < time.monotonic()
            ):
                self._jobs.pop(index, None)
        if is_hopeless:
            failed[0].raise_error()

    def _after_fork(self) -> None:
        self._jobs = {}


class ReplicaChoice:
    """One call's. Its replica counts as chosen until `close`."""

    def __init__(self, replicas: Replicas) -> None:
        self.index = 0
        self._replicas = replicas
        self._files: dict[int, Occupancy] = {}
        self._idle_since: dict[int, float] = {}
        self._ticket = QUEUE + time.monotonic_ns()

    def pauses(self, deadline: int | None, joins_a_batch: bool) -> Iterator[float]:
        """Yields how long to sleep before it looks again. When it ends, `index` is the choice."""
        began = time.monotonic()
        while not self._choose():
            if joins_a_batch and self._files:  # Only calls that wait in a worker can run together.
                self.index = list(self._files)[self._ticket // 1000 % len(self._files)]
                break
            if not seconds_left(deadline):
                raise MissedDeadlineError("no replica was free by the deadline")
            for occupancy in self._files.values():
                occupancy.take(self._ticket)
            pause = max(_SHORTEST_PAUSE_SECONDS, (time.monotonic() - began) / 32)
            yield seconds_left(deadline, min(pause, _LONGEST_PAUSE_SECONDS))
        for occupancy in self._files.values():
            occupancy.drop(self._ticket)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _choose(self) -> bool:
        for index in range(len(self._replicas.objects)):
            if (known := self._files.get(index)) and not known.is_taken(ALIVE):
                self._files.pop(index).close()
            if occupancy := self._files.get(index) or self._replicas.open(index):
                self._files[index] = occupancy
                if self._take(index, occupancy):
                    self.index = index
                    self._replicas.clear_finished(True)
                    return True
        self._replicas.clear_finished(bool(self._files))
        return False

    def _take(self, index: int, occupancy: Occupancy) -> bool:
        if occupancy.is_taken(RUNNING):
            self._idle_since.pop(index, None)
            return False
        if not occupancy.is_taken(QUEUE, self._ticket - QUEUE) and occupancy.take(CHOSEN):
            return True
        now = time.monotonic()
        return now - self._idle_since.setdefault(index, now) > _UNUSED_SECONDS
