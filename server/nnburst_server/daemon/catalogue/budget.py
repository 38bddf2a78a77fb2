"""Keeps the workers within `--memory`, the machine's memory, and an object's `max_memory`.

A model's size is known only once it has loaded. So with a budget models load one at a time, and
the workers may exceed it by that one.
"""

import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from nnburst_shared.contract.errors import ResourceExhaustedError
from nnburst_shared.contract.sizes import megabytes

from ...system.processes import resident_bytes
from ..supervision.process_memory import free_bytes
from ..supervision.worker_process import WorkerProcess
from ..supervision.workers import Workers
from .loaded_model import Eviction, LoadedModel
from .room import Resident, choose_victims

_LOOK_SECONDS = 0.02
# A building that downloads, hangs or waits for another object must not keep all others out.
_STALL_SECONDS = 5.0
_SLOW_EVICTION_SECONDS = 2.0
_LARGEST_GUESS = 1 << 30
# If something else has filled the machine, a model that is in use must not go again and again.
_IDLE_SECONDS, _RESPITE_SECONDS = 1.0, 60.0
_log = logging.getLogger(__name__)


@dataclass
class _Load:
    size: int = 0
    grown_at: float = 0.0


class MemoryBudget:
    """The catalogue's lock guards its attributes. Measuring is slow, and happens without it."""

    def __init__(
        self,
        models: Callable[[], list[LoadedModel]],
        workers: Workers,
        changed: threading.Condition,
    ) -> None:
        self.limit: int | None = None
        self._models, self._workers, self._changed = models, workers, changed
        self._waiting: list[LoadedModel] = []
        self._loads: dict[LoadedModel, _Load] = {}
        self._largest = 0

    def admit(self, model: LoadedModel) -> None:
        """Waits until there is room for it, or no more can be made. `finish` must follow."""
        with self._changed:
            self._waiting.append(model)
        while not (model.retired or (self._is_next(model) and self._make_room(model))):
            with self._changed:
                self._changed.wait(_LOOK_SECONDS)
        with self._changed:
            self._loads[model] = _Load(grown_at=monotonic())
            self._waiting.remove(model)
            self._changed.notify_all()

    def watch(self, model: LoadedModel) -> float:
        """Called while it loads. Returns the seconds until the next call."""
        if (load := self._loads.get(model)) and model.worker:
            if (size := resident_bytes(model.worker.pid)) > load.size + (1 << 20):
                load.size, load.grown_at = size, monotonic()
            self._make_room(None)
            if monotonic() - load.grown_at < _STALL_SECONDS:
                return _LOOK_SECONDS
        return 10 * _LOOK_SECONDS

    def check_fit(self, model: LoadedModel) -> None:
        """For one that has loaded. Only a new one is refused, so no call fails for an unloading."""
        if model not in self._loads or not model.worker:
            return
        is_limited = self.limit or model.max_memory
        model.size = self._size_of(model) if is_limited else resident_bytes(model.worker.pid)
        self._largest, label = max(self._largest, model.size), model.source.label
        if model.interface is None and model.size > (model.max_memory or math.inf):
            raise ResourceExhaustedError(
                f"{label} takes {megabytes(model.size)} as soon as it is built, and its "
                f"max_memory is {megabytes(model.max_memory)}; raise that"
            )
        if model.interface is None and self.limit:
            self._workers.refresh_reports()
            staying = [other for other in self._ready() if other.must_stay]
            if model.size + (taken := sum(map(self._size_of, staying))) > self.limit:
                names = ", ".join(repr(other.name) for other in staying[:8])
                others = f", of which {megabytes(taken)} cannot be unloaded ({names})" * bool(taken)
                raise ResourceExhaustedError(
                    f"{label} takes {megabytes(model.size)}, and the driver's --memory is "
                    f"{megabytes(self.limit)}{others}; raise that, or release other models"
                )

    def finish(self, model: LoadedModel) -> None:
        with self._changed:
            was_loading = self._loads.pop(model, None)
        if was_loading and self.limit:
            self._make_room(None)

    def tick(self) -> None:
        self._make_room(None)
        for model in self._ready():
            size = self._size_of(model) if model.max_memory else 0
            remark = f"it has grown past its max_memory of {megabytes(model.max_memory)}"
            if size <= model.max_memory:
                model.remark = ""
            elif not model.must_stay:
                model.evict(Eviction(f"{remark}, to {megabytes(size)}", is_for_a_new_worker=True))
            elif not model.remark:
                model.remark = f"{remark}, but has something to lose, so its worker stays"
                _log.warning("%r takes %s: %s", model.name, megabytes(size), model.remark)

    def can_hold(self, extra: int, worker: WorkerProcess) -> bool:
        """Whether a model of this worker may sleep. If need be, `tick` then unloads others."""
        if extra > free_bytes():
            return False
        staying = (m for m in self._ready() if m.worker is worker or m.must_stay)
        return not self.limit or extra + sum(map(self._size_of, staying)) <= self.limit

    def _is_next(self, model: LoadedModel) -> bool:
        with self._changed:
            since = monotonic() - _STALL_SECONDS
            is_busy = self.limit and any(load.grown_at > since for load in self._loads.values())
            return not is_busy and self._waiting[0] is model

    def _make_room(self, newcomer: LoadedModel | None) -> bool:
        """Returns False while it is worth waiting for more."""
        with self._changed:
            coming = sum(max(0, m.size - load.size) for m, load in self._loads.items())
        extra = newcomer.size if newcomer else 0
        guess = extra or min(self._largest, _LARGEST_GUESS) if newcomer else 0
        for_machine = guess + coming - free_bytes()
        if not self.limit and for_machine <= 0:
            return True
        sizes = {model: self._size_of(model) for model in self._ready()}
        ending = sum(worker.memory.measure() for worker in self._workers.ending())
        over = sum(sizes.values()) + ending + extra - self.limit if self.limit else 0
        if (needed := max(over, for_machine)) <= 0:
            return True
        since = monotonic() - _SLOW_EVICTION_SECONDS
        leaving = [model for model in sizes if model.eviction]
        needed -= ending + sum(sizes[model] for model in leaving if model.evicted_at > since)
        is_urgent = over > 0 or bool(newcomer or self._loads)
        can_go = needed > 0 and self._evict(sizes, needed, is_urgent, over > 0)
        return not (can_go or ending or leaving)

    def _evict(
        self, sizes: dict[LoadedModel, int], needed: int, is_urgent: bool, is_over_limit: bool
    ) -> bool:
        """Returns whether any model can go, now or soon."""
        if not any(model.may_be_unloaded and not model.eviction for model in sizes):
            return False
        if is_urgent or not all(model.must_stay for model in sizes):
            self._workers.refresh_reports()
        residents = []
        for model, size in sizes.items():
            if model.may_be_unloaded and not (model.eviction or model.must_stay):
                at_rest = max(model.used_at + _IDLE_SECONDS, model.evicted_at + _RESPITE_SECONDS)
                may_go_at = model.settled_at if is_urgent else at_rest
                residents.append(Resident(model, size, model.used_at, may_go_at))
        reason = "--memory is used up" if is_over_limit else "the machine's memory is running out"
        for victim in choose_victims(residents, needed, monotonic()):
            victim.size = sizes[victim]
            victim.evict(Eviction(reason))
        return bool(residents)

    def _ready(self) -> list[LoadedModel]:
        with self._changed:
            return [model for model in self._models() if model.replica]

    def _size_of(self, model: LoadedModel) -> int:
        """The models of a GPU, and the versions of an update, count as equal parts of a worker."""
        if not (worker := model.worker):
            return 0
        return worker.memory.measure() // max(1, self._workers.models_in(worker))
