"""What each model is running, and how many calls wait. It asks nothing of the workers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from nnburst_shared.objects.occupancy import QUEUE, Occupancy

from ...control.running_calls import Activity
from ..catalogue.loaded_model import LoadedModel, Replica
from ..supervision.worker_process import WorkerProcess
from .rows import Row

_QUEUE_BYTES = (1 << 62) - QUEUE


def activities(rows: Sequence[Row]) -> list[Activity]:
    """One for each row, with the oldest call first."""
    of_worker: dict[WorkerProcess, dict[int, Activity]] = {}
    found: dict[LoadedModel, Activity] = {}
    counted: set[int] = set()
    for model in dict.fromkeys(row.model for row in rows):
        found[model] = Activity()
        if replica := model.replica:
            if replica.worker not in of_worker:
                of_worker[replica.worker] = replica.worker.activities(replica.number)
            found[model] = activity = of_worker[replica.worker].get(replica.number, Activity())
            activity.running.sort(key=lambda call: -call.seconds)
            # Such a caller queues at every replica, and counts at the first.
            activity.waiting += len(tickets := _waiting_for_any(replica) - counted)
            counted |= tickets
    return [found[row.model] for row in rows]


def _waiting_for_any(replica: Replica) -> set[int]:
    """The tickets of the callers that wait, in their own processes, for a free replica."""
    if (source := replica.model.object_source) and source.replicas > 1:
        page = json.loads(replica.interface.engine_json)["status_page"]
        with suppress(OSError), closing(Occupancy(page)) as locks:  # Its worker has died.
            return set(_taken(locks, QUEUE, _QUEUE_BYTES))
    return set()


def _taken(locks: Occupancy, first: int, count: int) -> Iterator[int]:
    if not locks.is_taken(first, count):
        return
    if count == 1:
        yield first
    else:
        yield from _taken(locks, first, half := count // 2)
        yield from _taken(locks, first + half, count - half)
