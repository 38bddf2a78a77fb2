"""The table of loaded models: one for each content, device and set of options."""

import copy
import gc
import math
import threading
import weakref
from collections.abc import Callable
from time import monotonic

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import (
    DeadObjectError,
    InvalidArgumentError,
    MissedDeadlineError,
    past_limit,
)
from nnburst_shared.system.clock import seconds_left

from ..supervision.workers import Workers
from . import backoff
from .loaded_model import Hold, LoadedModel, Predecessor, Replica
from .model_states import FAILED, READY, RETIRE, UNLOADED
from .object_sources import ObjectSource
from .sources import Source
from .versions import ModelKey

# A caller waits out a backoff this short, and fails at once on a longer one.
_LONGEST_WAIT_SECONDS = 1.0
_CALLER_CHECK_SECONDS = 0.1
_TICKS_TO_UNLOAD = 3


class Catalogue:
    def __init__(self, workers: Workers, changed: threading.Condition) -> None:
        self.changed = changed
        self.loaded: dict[ModelKey, LoadedModel] = {}
        self.idle_limit = math.inf
        """The driver's `--idle-unload`."""
        self._workers = workers
        self._objects: weakref.WeakValueDictionary[bytes, ObjectSource]
        self._objects = weakref.WeakValueDictionary()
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

    def current_object(self, wanted: ObjectSource) -> ObjectSource:
        """The object that has this identity, unless its code has changed. Else `wanted` itself."""
        with self.changed:
            known = self._objects.setdefault(wanted.identity, wanted)
            holders = (model for model in self.loaded.values() if model.object_source is known)
            worker = next((model.worker for model in holders), None)
            known.check_terms(wanted)
        files = worker.sources.copy().values() if worker else ()
        is_stale = known.has_other_code(wanted) or any(file.has_changed() for file in files)
        with self.changed:
            if is_stale and self._objects.get(wanted.identity) is known:
                del self._objects[wanted.identity]
            return self._objects.setdefault(wanted.identity, wanted)

    def replace_object(self, source: ObjectSource) -> None:
        """From now on, this is the object that `share` finds under its identity."""
        with self.changed:
            self._objects[source.identity] = source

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
                self.loaded[key] = LoadedModel(
                    key, source, self._workers, self.changed, lambda: self.idle_limit, predecessor
                )
            if (model := self.loaded[key]) is not hold.model:
                self.release(hold)
            if model.object_source:  # It may have been retired since `current_object`.
                self._objects.setdefault(model.object_source.identity, model.object_source)
            hold.model = model
            model.holds.add(hold)
            model.add_source(source)
            self.changed.notify_all()
            return model

    def await_ready(
        self, hold: Hold, deadline: int | None, is_wanted: Callable[[], bool]
    ) -> Replica:
        """Waits until the hold's model is ready for its client. A failure releases the hold."""
        with self.changed:
            try:
                while not (replica := self._await_ready(hold, deadline, is_wanted)):
                    pass  # Its name has a new version.
            except BaseException:
                self.release(hold)
                raise
            hold.replica = replica
            return replica

    def release(self, hold: Hold) -> None:
        with self.changed:
            model, hold.model = hold.model, None
            if not model:
                return
            model.holds.remove(hold)
            # A crashed model stays a while, or every new load would start its backoff anew.
            is_backing_off = model.life.state is FAILED and isinstance(model.error, DeadObjectError)
            if not model.holds and (hold.name or not is_backing_off):
                self._retire(model)
            self.changed.notify_all()

    def has_unloaded(self) -> bool:
        with self.changed:
            return any(model.life.state is UNLOADED for model in self.loaded.values())

    def tick(self) -> None:
        with self.changed:
            for model in list(self.loaded.values()):
                forgotten_at = model.retry_at + backoff.LONGEST_SECONDS
                if not model.holds and monotonic() > forgotten_at:
                    self._retire(model)
        if self._collections_due:
            self._collections_due -= 1
            gc.collect()  # An error's traceback may hold a retired model's files in a cycle.

    def refuse_new(self) -> None:
        with self.changed:
            self._closed = True
            self.changed.notify_all()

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
        if (source := model.object_source) and self._objects.get(source.identity) is source:
            del self._objects[source.identity]
        self.changed.notify_all()
