"""Answers the workers' requests for GPU memory, and has models sleep or go to make room."""

import logging
import math
import re
import threading
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic

from nnburst_shared.contract.errors import Error, ResourceExhaustedError
from nnburst_shared.contract.sizes import megabytes

from ...native.gpu_ledger import (
    ASKING,
    AWAKE_ON_GPU,
    GRANTED,
    ORDER_TO_SLEEP,
    REFUSED,
    TO_CAPTURE,
    TO_START,
    socket_beside,
)
from ..chores import Chores
from ..supervision.gpu_links import GpuLink, GpuLinks
from ..supervision.worker_process import WorkerProcess
from ..supervision.workers import Workers
from .gpu_holders import GpuSurvey, Sleeper, Victim
from .gpu_room import Need, Plan, describe_refusal, fits_alone, plan_room
from .loaded_model import Eviction, LoadedModel

_LOOK_SECONDS = 0.005
# Until a grant has been used, the GPU's figures hold an unknown part of it.
_GRANT_SECONDS = 2.0
_ENDING_SECONDS = 5.0
_CLEARING_SECONDS = 10.0
# A survey takes time, and can miss memory that is changing hands. So a lack must last this long.
_LACKING_SECONDS = 1.0
_LACK = re.compile(
    r"out.of.memory|RESOURCE_EXHAUSTED|failed to allocate memory|ALLOC(ATION)?_FAIL", re.IGNORECASE
)
_log = logging.getLogger(__name__)


class GpuBudget:
    def __init__(
        self,
        models: Callable[[], list[LoadedModel]],
        workers: Workers,
        host_can_hold: Callable[[int, WorkerProcess], bool],
    ) -> None:
        self.limit: int | None = None
        """For each GPU."""
        self._models, self._workers, self._host_can_hold = models, workers, host_can_hold
        self._links = GpuLinks(socket_beside(f"{workers.socket_prefix}-worker"))
        self._lock = threading.Lock()
        self._sleepers: dict[GpuLink, list[Sleeper]] = {}
        self._ended_at: dict[int, float] = {}
        self._clearing_until = 0.0
        self._cleared = threading.Event()
        self._is_busy = False
        threading.Thread(target=self._run, name="gpu memory", daemon=True).start()

    def tick(self) -> None:
        """Other engines do not ask, so only measuring shows that they have passed the limit."""
        if self.limit:
            self._links.interrupt()

    def survey(self) -> GpuSurvey:
        with self._lock:
            workers, now = self._workers.by_pid(), monotonic()
            self._sleepers = {link: self._sleepers.get(link, []) for link in self._links.all}
            for link, known in self._sleepers.items():
                for row in link.tenants[len(known) :] if link.pid in workers else ():
                    known.append(Sleeper(link, workers[link.pid], row, len(known)))
            self._ended_at = {
                p: at for p, at in self._ended_at.items() if now - at < _ENDING_SECONDS
            }
            self._ended_at |= {worker.pid: now for worker in self._workers.ending() if worker.pid}
            given = self._all_sleepers(), self._models(), self._ended_at, self.limit
        return GpuSurvey(*given, self._host_can_hold)

    def check_fit(self, model: LoadedModel) -> None:
        """For a new one of an engine that has not asked."""
        if not self.limit or model.interface is not None:
            return
        self._workers.refresh_reports()
        survey = self.survey()
        for uuid in survey.uuids:
            if not (size := survey.model_bytes(model, uuid)) or model.counters.gpu_bytes:
                continue
            holders = survey.holders(uuid, None) + survey.last_resorts(uuid, None)
            gpu, movable = survey.gpu(uuid), sum(holder.resident.size for holder in holders)
            if gpu.taken - movable > self.limit:
                reason = describe_refusal(gpu, 0, size, movable)
                raise ResourceExhaustedError(f"{model.source.label} does not fit: {reason}")
        self.tick()

    def make_way(self, failure: Error) -> bool:
        """If an engine that does not ask has lacked memory, all that is idle goes. True if so."""
        if "of GPU memory" in str(failure) or not _LACK.search(str(failure)):
            return False
        if not self._idle_holders(self.survey()):
            return False
        self._cleared.clear()
        self._clearing_until = monotonic() + _CLEARING_SECONDS
        self._links.interrupt()
        self._cleared.wait(_CLEARING_SECONDS)
        return True

    def _all_sleepers(self) -> list[Sleeper]:
        return [sleeper for known in self._sleepers.values() for sleeper in known]

    def _run(self) -> None:
        looking = Chores(self._look)
        while True:
            self._links.wait(_LOOK_SECONDS if self._is_busy else None)
            self._is_busy = True  # Should it fail, it is tried again.
            looking.do()

    def _look(self) -> None:
        survey, sleepers, now = self.survey(), self._all_sleepers(), monotonic()
        asking = sorted((s for s in sleepers if s.row.request == ASKING), key=_asked_at)
        # A worker that others wait for may well be stuck, even if it waits too.
        for worker in {s.worker for s in asking} - {s.worker for s in sleepers if s.row.order}:
            worker.awaited_gpu_at = now
        if any(s.row.request == GRANTED and now - s.granted_at < _GRANT_SECONDS for s in sleepers):
            return
        victims, is_reserved = set[Victim](), False
        for asker in asking:
            row = asker.row
            if row.order or (is_reserved and row.state != AWAKE_ON_GPU):
                continue
            plan = self._plan(survey, asker)
            if plan.is_met:
                asker.answer(GRANTED)
                return
            if not is_reserved:
                victims.update(plan.victims)
            is_reserved |= not (plan.is_slow or plan.is_refused)
        if not asking:
            victims.update(self._unasked_victims(survey))
        if any(w.pid and w.pid not in survey.leaving for w in self._workers.ending()):
            return  # Its memory counted as neither a model's nor an ending worker's. Look again.
        self._send_away(victims, sleepers)
        self._is_busy = bool(asking or victims)

    def _plan(self, survey: GpuSurvey, asker: Sleeper) -> Plan[Victim]:
        row = asker.row
        is_new = bool(row.wanted_bytes)
        for uuid, size in survey.wanted_by(asker).items():
            finders = [partial(find, uuid, asker) for find in (survey.holders, survey.last_resorts)]
            need = Need(size, is_new, self._is_still_lacking(survey, uuid, asker))
            plan = plan_room(gpu := survey.gpu(uuid), need, finders[0], finders[1], monotonic())
            if plan.is_refused and row.purpose != TO_START:
                own, now = survey.own_bytes(asker, uuid), monotonic()
                asker.lacking_since = min(asker.lacking_since, now)
                if not fits_alone(gpu, own + size) or now - asker.lacking_since > _LACKING_SECONDS:
                    movable = sum(holder.resident.size for find in finders for holder in find())
                    asker.answer(REFUSED, describe_refusal(gpu, size, own, movable))
                return plan
            if not (plan.is_met or plan.is_refused):
                asker.lacking_since = math.inf
                return plan
        return Plan(is_met=True)

    def _is_still_lacking(self, survey: GpuSurvey, uuid: bytes, asker: Sleeper) -> bool:
        """After the GPU has failed a request, until one more holder has gone."""
        if not asker.row.failures:
            return False
        count = len(survey.holders(uuid, asker))
        if asker.holders_at_failure is None:
            asker.holders_at_failure = count
        return count >= asker.holders_at_failure

    def _unasked_victims(self, survey: GpuSurvey) -> Iterable[Victim]:
        if monotonic() < self._clearing_until and (idle := self._idle_holders(survey)):
            yield from idle
            return
        self._clearing_until = 0.0
        self._cleared.set()
        for uuid in survey.uuids if self.limit else ():
            if (gpu := survey.gpu(uuid)).taken > gpu.limit:
                # The latest stays, or one that is too large would go after each call.
                holders = sorted(survey.holders(uuid, None), key=lambda h: h.resident.used_at)
                is_loading = any(model.worker and not model.replica for model in self._models())
                others = holders if is_loading else holders[:-1]
                within = gpu._replace(total=math.inf, free=math.inf)
                yield from plan_room(within, Need(0, False), others.copy, list, monotonic()).victims

    def _idle_holders(self, survey: GpuSurvey) -> list[Victim]:
        residents = [h.resident for uuid in survey.uuids for h in survey.holders(uuid, None)]
        return [
            model
            for model, *_ in residents
            if model and not (isinstance(model, Sleeper) and model.row.users)
        ]

    def _send_away(self, victims: set[Victim], sleepers: list[Sleeper]) -> None:
        capturing = {s.link for s in sleepers if s.row.request and s.row.purpose == TO_CAPTURE}
        for sleeper in sleepers:
            row = sleeper.row
            if sleeper in victims and not row.order:
                _log.debug(
                    "%s of worker %d go to sleep", megabytes(sum(row.bytes)), sleeper.link.pid
                )
            sleeper.tell(is_to_sleep=sleeper in victims and row.request != GRANTED)
        waited_for = {s.link for s in sleepers if s.row.order == ORDER_TO_SLEEP} - capturing
        for link in waited_for:
            if since := link.still_since():
                for sleeper in self._sleepers[link]:
                    sleeper.row.quiet_at = int(since * 1e9)
        for model in victims:
            if isinstance(model, LoadedModel):
                model.evict(Eviction("its GPU memory is needed"))


def _asked_at(sleeper: Sleeper) -> int:
    return int(sleeper.row.asked_at)
