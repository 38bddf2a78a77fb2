"""The table of loaded models: one for each content, device and set of options."""

import copy
import gc
import itertools
import math
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import (
    DeadObjectError,
    Error,
    InvalidArgumentError,
    MissedDeadlineError,
    past_limit,
)
from nnburst_shared.contract.names import replica_identity
from nnburst_shared.system.clock import seconds_left

from ..supervision.workers import Workers
from . import backoff
from .budget import MemoryBudget
from .gpu_budget import GpuBudget
from .keyed_locks import KeyedLocks
from .loaded_model import Hold, LoadedModel, Predecessor, Replica
from .model_loader import ModelLoader
from .model_states import FAILED, LOADING, READY, RETIRE, UNLOADED
from .object_sources import ObjectSource
from .object_states import ObjectStates
from .sources import Source
from .versions import ModelKey, ModelSpec

# A caller waits out a backoff this short, and fails at once on a longer one.
_LONGEST_WAIT_SECONDS = 1.0
_CALLER_CHECK_SECONDS = 0.1
_TICKS_TO_UNLOAD = 3
_SECONDS_FOR_A_RETRY = 60.0
# The end of a call reaches the daemon a little before the caller's deadline.
_NEAR_DEADLINE_SECONDS = 0.1


class Catalogue:
    def __init__(self, workers: Workers, changed: threading.Condition) -> None:
        self.changed = changed
        self.loaded: dict[ModelKey, LoadedModel] = {}
        self.idle_limit = math.inf
        """The driver's `--idle-unload`."""
        self.budget = MemoryBudget(self._all, workers, changed)
        self.gpu_budget = GpuBudget(self._all, workers, self.budget.can_hold)
        self._workers = workers
        self._finding = KeyedLocks()
        self._closed = False
        self._collections_due = 0

    def find_loaded(self, digest: bytes) -> Source:
        with self.changed:
            for model in self.loaded.values():
                if model.key.digest == digest and model.source.is_kept:
                    return model.source
                if model.key.digest == digest and model.replica:
                    return model.replica.source
        raise InvalidArgumentError("the driver holds no model with that digest")

    def find_shared(self, name: str) -> list[ModelSpec]:
        """The replicas of the newest object that callers share under the name, if there is one."""
        with self.changed:
            newest = {
                source.identity: ModelSpec(model.key, source)
                for model in self.loaded.values()
                if (source := model.object_source) and not any(h.version for h in model.holds)
            }
        identities = map(partial(replica_identity, name), itertools.count())
        return [newest[found] for found in itertools.takewhile(newest.__contains__, identities)]

    def await_object(
        self,
        hold: Hold,
        key: ModelKey,
        wanted: ObjectSource,
        deadline: int | None,
        is_wanted: Callable[[], bool],
    ) -> Replica:
        """`attach` and `await_ready` for an object that is as `wanted` would be built.

        A building shows only as it goes what it reads. So a caller that has joined one may have to
        leave it again.
        """
        failed: set[ObjectSource] = set()

        def may_suit() -> bool:
            return is_wanted() and not found.differing_variable(wanted)

        try:
            while True:
                with self._finding[wanted.name]:
                    found_key, found = self._find_object(wanted, failed) or (key, wanted)
                    was_built = found.is_built
                    if found is wanted and wanted.replicas > 1:
                        wanted.states = self._states_of_twins(wanted) or wanted.states
                    self.attach(hold, found_key, found)
                if found is wanted or was_built:
                    return self.await_ready(hold, deadline, is_wanted)
                try:
                    self.await_ready(hold, deadline, may_suit)
                except Error:
                    if not (seconds_left(deadline) and is_wanted()) or found.suits(wanted):
                        raise
                    failed.add(found)
        except BaseException:
            self.release(hold)
            raise

    def _states_of_twins(self, wanted: ObjectSource) -> ObjectStates | None:
        """Callers prepare each replica by itself, and an update must reach them all."""
        with self.changed:
            sources = [model.object_source for model in reversed(self.loaded.values())]
        twins = (
            s for s in sources if s and s.name == wanted.name and s.identity != wanted.identity
        )
        return next((twin.states for twin in twins if twin.suits(wanted)), None)

    def _find_object(
        self, wanted: ObjectSource, failed: set[ObjectSource]
    ) -> tuple[ModelKey, ObjectSource] | None:
        with self.changed:
            newest_first = [
                (model.key, source, bool(model.holds))
                for model in reversed(self.loaded.values())
                if (source := model.object_source) and source.identity == wanted.identity
            ]
        if in_use := next((source for _, source, is_held in newest_first if is_held), None):
            in_use.refuse_conflict(wanted)
        usable = ((key, source) for key, source, _ in newest_first if source not in failed)
        return next((pair for pair in usable if pair[1].suits(wanted)), None)

    def set_idle_limit(self, seconds: float) -> None:
        with self.changed:
            self.idle_limit = seconds
            self.changed.notify_all()

    def attach(
        self, hold: Hold, key: ModelKey, source: Source, predecessor: Predecessor | None = None
    ) -> LoadedModel:
        """Has it hold this model until `release`, in place of any other. It does not wait."""
        with self.changed:
            if key not in self.loaded:
                if len(self.loaded) >= limits.MODELS:
                    raise past_limit("loaded models", len(self.loaded) + 1, limits.MODELS)
                ModelLoader(
                    new := LoadedModel(key, source, self.changed),
                    self._workers,
                    self.changed,
                    lambda: self.idle_limit,
                    self.budget,
                    self.gpu_budget,
                    predecessor,
                ).start()
                self.loaded[key] = new
            if (model := self.loaded[key]) is not hold.model:
                self.release(hold)
            hold.model = model
            model.holds.add(hold)
            model.log_names.add(hold.name or model.name)
            model.add_source(source)
            self.changed.notify_all()
            return model

    def change_content(self, model: LoadedModel, digest: bytes, source: Source) -> None:
        """For one whose weights are replaced in place. Call it under the lock."""
        del self.loaded[model.key]
        model.take_content(digest, source)
        self.loaded[model.key] = model

    def await_ready(
        self, hold: Hold, deadline: int | None, is_wanted: Callable[[], bool]
    ) -> Replica:
        """Waits until the hold's model is ready for its client. A failure releases the hold."""
        with self.changed:
            try:
                while not (replica := self._await_ready(hold, deadline, is_wanted)):
                    pass  # Its name has a new version.
            except BaseException:
                model, left = hold.model, seconds_left(deadline, 1.0)
                is_building = model and model.object_source and model.life.state is LOADING
                if model and is_building and not hold.name and left < _NEAR_DEADLINE_SECONDS:
                    model.kept_until = monotonic() + _SECONDS_FOR_A_RETRY
                self.leave(hold)
                raise
            hold.replica, replica.model.kept_until = replica, 0.0
            return replica

    def leave(self, hold: Hold) -> None:
        """`release`, for a client that has finished. A name's own model needs no keeping."""
        with self.changed:
            if (model := hold.model) and all(other.client for other in model.holds):
                model.keep = max(model.keep, hold.keep)
            self.release(hold)

    def release(self, hold: Hold) -> None:
        with self.changed:
            model, hold.model = hold.model, None
            if not model:
                return
            model.holds.remove(hold)
            # A crashed model stays a while, or every new load would start its backoff anew.
            is_backing_off = model.life.state is FAILED and isinstance(model.error, DeadObjectError)
            if model.keep and model.life.state is not FAILED:
                model.kept_until = max(model.kept_until, monotonic() + model.keep)
            is_kept = (is_backing_off and not hold.version) or model.kept_until > monotonic()
            if not (model.holds or is_kept):
                self._retire(model)
            self.changed.notify_all()

    def has_kept(self) -> bool:
        with self.changed:
            models = self.loaded.values()
            return any(m.kept_until > monotonic() and m.life.state is not FAILED for m in models)

    def has_unloaded(self) -> bool:
        with self.changed:
            return any(model.life.state is UNLOADED for model in self.loaded.values())

    def tick(self) -> None:
        with self.changed:
            for model in list(self.loaded.values()):
                has_failed = model.life.state is FAILED
                forgotten_at = model.retry_at + backoff.LONGEST_SECONDS if has_failed else 0.0
                if not model.holds and monotonic() > max(forgotten_at, model.kept_until):
                    self._retire(model)
        if self._collections_due:
            self._collections_due -= 1
            gc.collect()  # An error's traceback may hold a retired model's files in a cycle.

    def refuse_new(self) -> None:
        with self.changed:
            self._closed = True
            self.changed.notify_all()

    def _all(self) -> list[LoadedModel]:
        return list(self.loaded.copy().values())

    def _await_ready(
        self, hold: Hold, deadline: int | None, is_wanted: Callable[[], bool]
    ) -> Replica | None:
        """None if the hold has moved to another model."""
        if not (model := hold.model):
            raise DeadObjectError(f"{hold.name!r} was unpublished while it was being prepared")
        failed_loads, client = model.failed_loads, hold.client and hold.client.number
        if model.life.state is FAILED and not isinstance(model.error, DeadObjectError):
            model.retry_at = monotonic()  # A refusal is cheap, and its cause may have gone.
            self.changed.notify_all()
        while hold.model is model:
            model.note_use()
            is_ready = model.shown_state is READY and not model.is_unloading
            if is_ready and not model.crashes.seconds_to_wait(client, monotonic()):
                return model.replica
            if self._closed:
                raise DeadObjectError("the driver is stopping")
            if model.error and model.failed_loads > failed_loads:
                raise copy.copy(model.error)
            if (pause := model.retry_at - monotonic()) > _LONGEST_WAIT_SECONDS:
                raise DeadObjectError(
                    f"{model.name!r} keeps failing, and is next tried in {pause:.0f} s: "
                    f"{model.error}"
                )
            if not seconds_left(deadline) or not is_wanted():
                raise MissedDeadlineError(f"{model.name!r} was not ready by the deadline")
            self.changed.wait(seconds_left(deadline, _CALLER_CHECK_SECONDS))
        return None

    def _retire(self, model: LoadedModel) -> None:
        model.life.move(RETIRE)
        del self.loaded[model.key]
        self._collections_due = _TICKS_TO_UNLOAD
        self.changed.notify_all()
