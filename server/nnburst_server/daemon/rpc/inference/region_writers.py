"""Keeps a request out of shared memory that an earlier, abandoned request may still write to."""

import threading
from collections.abc import Callable

from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.system.clock import seconds_left

from .messages import InferRequest, RegionSlice
from .requesters import Requester


class RegionWriters:
    def __init__(self) -> None:
        self._writers: dict[threading.Event, tuple[list[RegionSlice], Requester]] = {}

    def wait_for_abandoned(self, request: InferRequest, deadline: int | None) -> None:
        parts = (*request.outputs.values(), *(data for _, data in request.inputs.values()))
        used = [part for part in parts if isinstance(part, RegionSlice)]
        for done, (written, caller) in self._writers.copy().items() if used else ():
            is_in_the_way = any(_overlap(a, b) for a in used for b in written)
            if is_in_the_way and not caller.is_active() and not done.wait(seconds_left(deadline)):
                raise MissedDeadlineError("an earlier call was still writing to this shared memory")

    def add(self, request: InferRequest, caller: Requester) -> Callable[[], None] | None:
        """Returns what to call once the worker has let go, if the request writes to a region."""
        if not (written := [part for part in request.outputs.values() if part]):
            return None
        done = threading.Event()
        self._writers[done] = written, caller

        def finish() -> None:
            del self._writers[done]
            done.set()

        return finish


def _overlap(a: RegionSlice, b: RegionSlice) -> bool:
    is_one_pool = a.region.key.lstrip("/") == b.region.key.lstrip("/")
    return is_one_pool and a.offset < b.offset + b.length and b.offset < a.offset + a.length
