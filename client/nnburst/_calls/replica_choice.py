"""Finds a free replica for a call. Callers that find none wait their turn, in all processes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.objects.occupancy import ALIVE, QUEUE, RUNNING, STREAMING, Occupancy
from nnburst_shared.objects.status_page import STALE_BEFORE_NS
from nnburst_shared.system import forking
from nnburst_shared.system.background import BackgroundJob
from nnburst_shared.system.clock import seconds_left

from .resilient_object import ResilientObject

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 50e-6, 2e-3
# A replica that idles for this long was chosen, or is awaited, by a caller that is suspended.
_UNUSED_SECONDS = 0.05
_CHOSEN = 1 << 62
"""A caller that has chosen a replica locks the byte that lies STALE_BEFORE_NS after this one."""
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
        if (prepared := shared.current) and (occupancy := _open_if_alive(shared)):
            return occupancy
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

    def note_all_reported(self) -> None:
        """One error tells of all the replicas that have been lost by now."""
        for shared in self.objects if len(self.objects) > 1 else ():
            occupancy = _open_if_alive(shared)
            shared.note_reported("" if occupancy else shared.changed_page)
            if occupancy:
                occupancy.close()

    def _after_fork(self) -> None:
        self._jobs = {}


def _open_if_alive(shared: ResilientObject) -> Occupancy | None:
    with suppress(FileNotFoundError):
        if shared.page:
            if (occupancy := Occupancy(shared.page.name)).is_taken(ALIVE):
                return occupancy
            occupancy.close()
    return None


class ReplicaChoice:
    """One call's. Its replica counts as chosen until `close`."""

    def __init__(self, replicas: Replicas) -> None:
        self.index = 0
        self._replicas = replicas
        self._files: dict[int, Occupancy] = {}
        self._idle_since: dict[int, float] = {}
        self._ticket = QUEUE + time.monotonic_ns()

    def pauses(self, deadline: int | None, may_wait_in_worker: bool) -> Iterator[float]:
        """Yields how long to sleep before it looks again. When it ends, `index` is the choice."""
        began = time.monotonic()
        while not self._choose():
            # Only calls that wait in a worker can join a batch, or have a stream read ahead.
            files = self._files.values()
            if files and (may_wait_in_worker or all(file.is_taken(STREAMING) for file in files)):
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
        page = self._replicas.objects[index].page
        assert page
        stale, now = page.words[STALE_BEFORE_NS], time.monotonic()
        earlier = self._ticket - QUEUE - stale
        is_first = earlier <= 0 or not occupancy.is_taken(QUEUE + stale, earlier)
        if is_first and occupancy.take(_CHOSEN + stale):
            return True
        if now - self._idle_since.setdefault(index, now) > _UNUSED_SECONDS:
            # From now on all callers pass over the locks that have held this one up.
            page.words[STALE_BEFORE_NS] = max(stale + 1, self._ticket - QUEUE)
            del self._idle_since[index]
        return False
