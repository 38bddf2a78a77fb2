"""The table of loaded models: one for each content, device and set of options."""

import copy
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import (
    DeadObjectError,
    Error,
    InvalidArgumentError,
    MissedDeadlineError,
    past_limit,
)
from nnburst_shared.contract.types import PrepareOptions
from nnburst_shared.system.clock import seconds_left

from ...backends import DeviceInfo
from ..supervision.workers import Workers
from . import backoff
from .loaded_model import LoadedModel, ModelKey, Replica
from .model_states import FAILED, READY, RETIRE
from .object_sources import ObjectSource
from .sources import Source

# A caller waits out a backoff this short, and fails at once on a longer one.
_LONGEST_WAIT_SECONDS = 1.0
_CALLER_CHECK_SECONDS = 0.1


class Catalogue:
    def __init__(self, workers: Workers, changed: threading.Condition) -> None:
        self.served: dict[str, tuple[Source, LoadedModel]] = {}
        self.changed = changed
        self.loaded: dict[ModelKey, LoadedModel] = {}
        self._workers = workers
        self._objects: weakref.WeakValueDictionary[bytes, ObjectSource]
        self._objects = weakref.WeakValueDictionary()
        self._closed = False

    def serve(self, name: str, source: Source, device: DeviceInfo, options: PrepareOptions) -> None:
        """Holds a model for as long as the daemon runs."""
        if name in self.served:
            raise InvalidArgumentError(f"two models would be served as {name!r}; rename one")
        key = ModelKey(source.identify().digest, device, options)
        self.served[name] = source, self._hold(key, source)

    def find_served(self, name: str) -> tuple[Source, bytes]:
        if name not in self.served:
            names = ", ".join(map(repr, self.served)) or "none"
            raise InvalidArgumentError(
                f"{name!r} is neither a file nor a served model (served: {names})"
            )
        source, model = self.served[name]
        return source, model.key.digest

    def find_loaded(self, digest: bytes) -> Source:
        with self.changed:
            for model in self.loaded.values():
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

    def named(self) -> list[tuple[str, LoadedModel]]:
        """Each model under its own name, or under every name that it is served by."""
        with self.changed:
            return [
                (name, model)
                for model in self.loaded.values()
                for name in [n for n, (_, m) in self.served.items() if m is model] or [model.name]
            ]

    def acquire(
        self,
        key: ModelKey,
        source: Source,
        deadline: int | None,
        is_wanted: Callable[[], bool],
        client: int | None = None,
    ) -> Replica:
        """Holds a model until `release`, and waits until it is ready for `client`."""
        with self.changed:
            model = self._hold(key, source)
            try:
                return self._await_ready(model, deadline, is_wanted, client)
            except BaseException:
                self.release(model)
                raise

    def release(self, model: LoadedModel) -> None:
        with self.changed:
            model.holders -= 1
            # A crashed model stays a while, or every new load would start its backoff anew.
            is_backing_off = model.life.state is FAILED and isinstance(model.error, DeadObjectError)
            if not model.holders and not is_backing_off:
                self._retire(model)

    def tick(self) -> None:
        with self.changed:
            for model in list(self.loaded.values()):
                forgotten_at = model.retry_at + backoff.LONGEST_SECONDS
                if not model.holders and monotonic() > forgotten_at:
                    self._retire(model)

    def retry_mended_files(self) -> None:
        """If a served model has never loaded, this tries again when its file changes."""
        for name, (source, model) in list(self.served.items()):
            if model.error and not model.has_loaded:
                with suppress(Error):
                    key = model.key._replace(digest=source.identify().digest)
                    if key != model.key:
                        self.served[name] = source, self._hold(key, source)
                        self.release(model)

    def refuse_new(self) -> None:
        with self.changed:
            self._closed = True
            self.changed.notify_all()

    def _hold(self, key: ModelKey, source: Source) -> LoadedModel:
        with self.changed:
            if key not in self.loaded:
                if len(self.loaded) >= limits.MODELS:
                    raise past_limit("loaded models", len(self.loaded) + 1, limits.MODELS)
                self.loaded[key] = LoadedModel(key, source, self._workers, self.changed)
            model = self.loaded[key]
            if model.object_source:  # It may have been retired since `current_object`.
                self._objects.setdefault(model.object_source.identity, model.object_source)
            model.holders += 1
            model.add_source(source)
            self.changed.notify_all()
            return model

    def _await_ready(
        self,
        model: LoadedModel,
        deadline: int | None,
        is_wanted: Callable[[], bool],
        client: int | None,
    ) -> Replica:
        failed_loads = model.failed_loads
        if model.life.state is FAILED and not isinstance(model.error, DeadObjectError):
            model.retry_at = monotonic()  # A refusal is cheap, and its cause may have gone.
        while not (model.replica and model.shown_state is READY) or model.crashes.seconds_to_wait(
            client, monotonic()
        ):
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
        return model.replica

    def _retire(self, model: LoadedModel) -> None:
        model.life.move(RETIRE)
        del self.loaded[model.key]
        if (source := model.object_source) and self._objects.get(source.identity) is source:
            del self._objects[source.identity]
        self.changed.notify_all()
