"""Who has the memory of each GPU at one moment, and who could give it back."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from time import monotonic

from ...native.gpu_ledger import (
    ASLEEP_ON_HOST,
    AWAKE_ON_GPU,
    FALLING_ASLEEP,
    GRANTED,
    ORDER_TO_SLEEP,
    ORDER_TO_STAY,
    TO_CAPTURE,
    TO_START,
    Tenant,
)
from ..supervision.gpu_links import GpuLink
from ..supervision.gpus import read_gpus
from ..supervision.worker_process import WorkerProcess
from .gpu_room import Gpu, Holder
from .loaded_model import LoadedModel
from .room import Resident

# What a worker is taken to need besides its tensors, until one has been measured.
_CONTEXT_BYTES = 700 << 20
_CONTEXT_SECONDS = 2.0
_SLOW_SECONDS = 0.5
_STUCK_EVICTION_SECONDS = 10.0
# Between two calls that have both been waiting, a model is idle for a moment.
_BUSY_SECONDS = 0.005
_TURN_WITHIN_A_CALL_SECONDS = 1.0


class Sleeper:
    """A tenant of a worker's ledger."""

    def __init__(self, link: GpuLink, worker: WorkerProcess, row: Tenant, number: int) -> None:
        self.link, self.worker, self.row = link, worker, row
        self.can_sleep = bool(number or worker.is_for_object)
        self.granted_at = self.started_at = -math.inf
        self.lacking_since = math.inf
        self.holders_at_failure: int | None = None
        self._told_at = self._slow_until = -math.inf

    @property
    def sizes(self) -> Counter[bytes]:
        """While it is awake."""
        return Counter({uuid: self.row.bytes[at] for at, uuid in self.link.gpus.items()})

    def as_holder(self, uuid: bytes, now: float) -> "Holder[Victim]":
        row = self.row
        used_at, may_go_at = max(row.used_at, row.touched_outside_at) / 1e9, 0.0
        if row.order == ORDER_TO_SLEEP:
            if row.state == AWAKE_ON_GPU and now - self._told_at > _SLOW_SECONDS:
                self._slow_until = now + 2 * _SLOW_SECONDS
            used_at = -math.inf
        elif row.users or row.request or now - used_at < _BUSY_SECONDS:
            # Its turn must outlast the moving, or models would do nothing else.
            turn = max(2 * row.wake_ns / 1e9, _TURN_WITHIN_A_CALL_SECONDS * bool(row.request))
            used_at, may_go_at = now, row.woke_at / 1e9 + turn
        is_slow = (
            now < self._slow_until and row.state == AWAKE_ON_GPU and bool(row.users or row.order)
        )
        return Holder(Resident(self, self.sizes[uuid], used_at, may_go_at), is_slow)

    def tell(self, is_to_sleep: bool) -> None:
        if is_to_sleep and not self.row.order:
            self.row.order, self._told_at = ORDER_TO_SLEEP, monotonic()
            self.link.ring()
        elif not is_to_sleep and self.row.order == ORDER_TO_SLEEP:
            self.row.order = ORDER_TO_STAY
            self.link.ring()

    def answer(self, verdict: int, refusal: str = "") -> None:
        self.granted_at, self.holders_at_failure = monotonic(), None
        self.lacking_since = math.inf
        if self.row.purpose == TO_START:
            self.started_at = self.granted_at
        self.row.refusal = refusal.encode()
        self.row.request = verdict
        self.link.ring()


Victim = Sleeper | LoadedModel | None
"""None stands for a worker that is ending."""


class GpuSurvey:
    def __init__(
        self,
        sleepers: Sequence[Sleeper],
        models: Sequence[LoadedModel],
        leaving: Iterable[int],
        limit: int | None,
        host_can_hold: Callable[[int, WorkerProcess], bool],
    ) -> None:
        """`leaving` has the ids of workers that have ended lately, or are about to."""
        self._sleepers, self._models, self.leaving = sleepers, models, set(leaving)
        self._limit, self._host_can_hold = limit, host_can_hold
        self._now = monotonic()
        # First, so that what falls asleep meanwhile counts twice, and not as free twice.
        self._tensors: dict[bytes, Counter[int]] = defaultdict(Counter)
        self._granted = [sleeper for sleeper in sleepers if sleeper.row.request == GRANTED]
        for sleeper in sleepers:
            for uuid, size in sleeper.sizes.items():
                self._tensors[uuid][sleeper.worker.pid] += size * (
                    sleeper.row.state != ASLEEP_ON_HOST
                )

    @cached_property
    def _in_full(self) -> dict[bytes, Counter[int]]:
        """What each of the driver's workers has on each GPU."""
        ours = {m.worker.pid for m in self._models if m.worker} | self.leaving
        found: dict[bytes, Counter[int]] = defaultdict(Counter)
        for uuid, use in read_gpus().items():
            found[uuid].update({pid: size for pid, size in use.by_process.items() if pid in ours})
        for uuid, by_worker in self._tensors.items():
            for pid, size in by_worker.items():
                found[uuid][pid] = found[uuid][pid] or (size and size + _CONTEXT_BYTES)
        return found

    @property
    def uuids(self) -> list[bytes]:
        return list(self._in_full)

    def gpu(self, uuid: bytes) -> Gpu:
        starting = sum(
            self._now - s.started_at < _CONTEXT_SECONDS and not s.sizes.total() and uuid in s.sizes
            for s in self._sleepers
            if not (s.row.request or s.worker.is_ending)  # A destructor leaves no tensors either.
        )
        coming = sum(self.wanted_by(sleeper)[uuid] for sleeper in self._granted)
        coming += starting and starting * self._context_bytes(uuid)
        gpu = (
            Gpu(taken=self._in_full[uuid].total() + coming, limit=self._limit)
            if self._limit
            else Gpu()
        )
        use = read_gpus(with_processes=False).get(uuid)
        return gpu._replace(total=use.total, free=use.free - coming) if use else gpu

    def wanted_by(self, sleeper: Sleeper) -> Counter[bytes]:
        row, wanted = sleeper.row, Counter[bytes]()
        if uuid := sleeper.link.gpus.get(row.wanted_gpu):
            wanted[uuid] = (
                self._context_bytes(uuid) if row.purpose == TO_START else row.wanted_bytes
            )
        return +wanted if row.state == AWAKE_ON_GPU else wanted + sleeper.sizes

    def own_bytes(self, sleeper: Sleeper, uuid: bytes) -> int:
        awake = sleeper.sizes[uuid] * (sleeper.row.state == AWAKE_ON_GPU)
        return int(awake) + self._unmanaged(sleeper.worker.pid, uuid)

    def model_bytes(self, model: LoadedModel, uuid: bytes | None = None) -> int:
        """The models of other engines count as equal parts of what their worker has."""
        if not (worker := model.worker):
            return 0
        uuids = [uuid] if uuid else self.uuids
        if worker.is_for_object:
            return sum(self._in_full[one][worker.pid] for one in uuids)
        if model.counters.can_sleep:
            return model.counters.gpu_bytes
        beside = [other for other in self._models if other.worker is worker]
        others = sum(not other.counters.can_sleep for other in beside)
        size = sum(self._unmanaged(worker.pid, one) for one in uuids)
        return max(0, size - _CONTEXT_BYTES * (others < len(beside))) // max(1, others)

    def holders(self, uuid: bytes, asker: Sleeper | None) -> list[Holder[Victim]]:
        awake = [s for s in self._sleepers if s.sizes[uuid] and s.row.state != ASLEEP_ON_HOST]
        found = [s.as_holder(uuid, self._now) for s in awake if self._may_sleep(s, asker)]
        sleeping = {s.worker for s in self._sleepers if s.sizes[uuid] and s.worker.is_for_object}
        files_that_sleep = (m for m in self._models if m.counters.can_sleep and not m.object_source)
        others = set(self._models) - set(files_that_sleep)
        found += self._unloadable((m for m in others if m.worker not in sleeping), uuid, asker)
        ending = sum(self._in_full[uuid][pid] for pid in self.leaving)
        return found + [Holder(Resident(None, ending, -math.inf, 0.0))] * bool(ending)

    def last_resorts(self, uuid: bytes, asker: Sleeper | None) -> list[Holder[Victim]]:
        """Unloading an object frees its context too. It also needs no room on the host."""
        kept = [s for s in self._sleepers if s.sizes[uuid] and s.can_sleep]
        objects = {s.worker for s in kept if s.worker.is_for_object}
        hindered = {s.worker for s in kept if not self._may_sleep(s, asker)}
        models = (
            model
            for model in self._models
            if model.worker in objects or (model.worker in hindered and model.counters.gpu_bytes)
        )
        moving = {s.worker: s.sizes[uuid] for s in kept if s.row.state != ASLEEP_ON_HOST}
        found = []
        for holder in self._unloadable(models, uuid, asker):
            model, size, *_ = resident = holder.resident
            if isinstance(model, LoadedModel) and model.worker and model.worker not in hindered:
                size -= moving.get(model.worker, 0)  # Its sleep is counted on already.
            found.append(holder._replace(resident=resident._replace(size=size)))
        return found

    def _context_bytes(self, uuid: bytes) -> int:
        measured = (self._unmanaged(s.worker.pid, uuid) for s in self._sleepers if s.sizes[uuid])
        return min(filter(None, measured), default=_CONTEXT_BYTES)

    def _unmanaged(self, pid: int, uuid: bytes) -> int:
        return max(0, self._in_full[uuid][pid] - self._tensors[uuid][pid])

    def _may_sleep(self, sleeper: Sleeper, asker: Sleeper | None) -> bool:
        row = sleeper.row
        if sleeper is asker or not sleeper.can_sleep or sleeper.worker.pid in self.leaving:
            return False
        if row.state == FALLING_ASLEEP:
            return True
        # A capture keeps the worker's other models waiting, in the middle of their calls.
        is_in_the_way = asker and asker.row.purpose == TO_CAPTURE and asker.link is sleeper.link
        if (is_in_the_way and row.users) or self._now - row.failed_at / 1e9 < 1:
            return False
        more = sleeper.sizes.total() - row.host_bytes
        return bool(row.order) or more <= 0 or self._host_can_hold(more, sleeper.worker)

    def _unloadable(
        self, models: Iterable[LoadedModel], uuid: bytes, asker: Sleeper | None
    ) -> list[Holder[Victim]]:
        found: list[Holder[Victim]] = []
        for model in models:
            if not (replica := model.replica) or not (size := self.model_bytes(model, uuid)):
                continue
            is_asking = asker and asker.worker is replica.worker and model.object_source
            if is_asking or replica.worker.pid in self.leaving:
                continue
            if not model.eviction:
                if not model.must_stay:
                    found.append(Holder(Resident(model, size, model.used_at, model.settled_at)))
            elif (waited := self._now - model.evicted_at) < _STUCK_EVICTION_SECONDS:
                found.append(Holder(Resident(model, size, -math.inf, 0.0), waited > _SLOW_SECONDS))
        return found
