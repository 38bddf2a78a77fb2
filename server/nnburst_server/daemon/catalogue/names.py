"""The table of names. Each stands for one version at a time, and its followers move with it."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import replace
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
from nnburst_shared.contract.interfaces import is_same_interface
from nnburst_shared.contract.suggestions import suggestion
from nnburst_shared.contract.validation import check_feature_level
from nnburst_shared.system.clock import deadline_after, seconds_left

from ... import control
from . import object_updates
from .departures import Departure
from .entries import Entry
from .keyed_locks import KeyedLocks
from .loaded_model import Hold, LoadedModel, Predecessor, Replica
from .models import Catalogue
from .object_sources import ObjectSource
from .object_states import ObjectStates, StateFile
from .patience import Patience
from .snapshots import snapshot
from .sources import Source
from .stored_names import StoredName, StoredNames
from .updates_in_place import await_swaps, begin_swaps
from .versions import ModelSpec, Overlay, Version

# A worker may die for another reason than the new version, such as another model in it.
_MOST_TRIES, _RETRY_SECONDS = 4, 30.0
_LONGEST_WARMING_SECONDS = control.WARMING_SECONDS + 5
_LOCK_CHECK_SECONDS = 0.1
_log = logging.getLogger(__name__)


class Names:
    """The catalogue's lock guards the table. Changes to one name take turns."""

    def __init__(self, models: Catalogue, stored: StoredNames) -> None:
        self.stored = stored
        self.entries: dict[str, Entry] = {}
        self._models = models
        self._changing = KeyedLocks()

    @property
    def has_published(self) -> bool:
        return any(entry.is_published for entry in self.entries.copy().values())

    def get(self, name: str) -> Entry:
        if not (entry := self.entries.get(name)):
            known = list(self.entries)
            raise InvalidArgumentError(
                f"{name!r} is neither a file nor a served model{suggestion(name, known)} "
                f"(served: {', '.join(map(repr, known)) or 'none'})"
            )
        return entry

    def follow(
        self, hold: Hold, deadline: int | None, is_wanted: Callable[[], bool]
    ) -> tuple[Replica, Version]:
        """Attaches a hold that has a name and an overlay, and waits until its model is ready."""
        assert hold.overlay is not None
        with self._models.changed:
            is_for_object = hold.overlay.replica is not None
            find = self.find if is_for_object else lambda name: self.get(name).version
            self._attach(hold, find(hold.name), hold.overlay)
            return self._models.await_ready(hold, deadline, is_wanted), find(hold.name)

    def find(self, name: str) -> Version:
        """An object that callers share under the name will do too. It is version 0."""
        if name not in self.entries and (replicas := self._models.find_shared(name)):
            return Version(name, replicas, number=0)
        return self.get(name).version

    def serve(self, version: Version, is_published: bool = False) -> None:
        """As the driver starts: the name exists at once, even if its model fails to load."""
        self._install(version)
        self.entries[version.name].is_published = is_published

    def publish(self, version: Version, patience: Patience, by_client: bool) -> int:
        """Returns the number that the version has got."""
        with self._turn(version.name, patience):
            entry = self.entries.get(version.name)
            if entry and by_client:
                version = replace(version, configured=entry.version.configured)
            is_same = entry and version.repeats(entry.version)
            if entry and is_same:
                replicas = entry.version.replicas if version.is_object else version.replicas
                version = replace(version, replicas=replicas, number=entry.version.number)
            elif entry:
                version = replace(version, number=entry.version.number + 1)
            elif len(self.entries) >= limits.MODELS:
                raise past_limit("names", len(self.entries) + 1, limits.MODELS)
            self._change(version, patience, is_update=False)
            self.entries[version.name].is_published |= by_client
            if by_client or (is_same and version.name in self.stored):
                self._store(version.name)
            else:
                self.stored.forget(version.name)
            return version.number

    def update(
        self,
        name: str,
        make: Callable[[ModelSpec], Source],
        changed: Collection[str],
        patience: Patience,
    ) -> int:
        """`make` returns the new content, given the present version. `changed` names its news."""
        with self._turn(name, patience):
            old = self.get(name).version
            if old.is_object:
                raise InvalidArgumentError(f"{name!r} has just become a Python object; try again")
            source = make(spec := old.replicas[0])
            new = ModelSpec(spec.key._replace(digest=source.identify().digest), source)
            version = replace(old, replicas=[new], origin=None, number=old.number + 1)
            entry, holds = self.entries[name], partial(self._all_holds, name)
            if not (swaps := begin_swaps(self._models, holds, entry, version, changed, patience)):
                self._change(version, patience, is_update=True)
            self._store(name)
            await_swaps(swaps)
            return version.number

    def update_object(
        self, name: str, receive: Callable[[ObjectStates], StateFile], patience: Patience
    ) -> tuple[int, ObjectStates]:
        """The object stays the same, so its followers have nothing to do."""
        with self._turn(name, patience):
            old, models = self.find(name), self._models
            if not isinstance(source := old.replicas[0].source, ObjectSource):
                raise InvalidArgumentError(f"{name!r} has just become a file; try again")
            state, number = receive(source.states), (old.number or 1 + source.states.updates) + 1
            patience.settle(name, number)
            on_record = source.states.files  # They must stay until the record has changed.
            first = object_updates.load_first(models, old.replicas[0], name, state, patience)
            object_updates.load_others(models, old.replicas, source.states, state, first)
            if entry := self.entries.get(name):
                with models.changed:
                    entry.version = replace(old, number=number)
                    for hold in self._all_holds(name):
                        hold.version = number
                self._store(name)
            del on_record
            return number, source.states

    def unpublish(self, name: str, patience: Patience) -> None:
        with self._turn(name, patience):
            self._await_workers(name, patience)
            with self._models.changed:
                patience.check(name)
                entry, departure = self.get(name), Departure(self._models)
                for hold in self._followers(name):
                    departure.dismiss(hold)
                    self._models.release(hold)
                departure.start(entry.holds, lambda: None)
                del self.entries[name]
            self.stored.forget(name)
            departure.await_switch()
        _log.info("%r is unpublished", name)

    def retry_mended_files(self) -> None:
        """If a served model has never loaded, this tries again when its file changes."""
        for name, entry in self.entries.copy().items():
            origin, models = entry.version.origin, entry.models
            if not (origin and models and models[0].error and not models[0].interface):
                continue
            with suppress(Error), self._turn(name, Patience(deadline_after(0))):
                key = models[0].key
                if entry.version.origin is origin and origin.identify().digest != key.digest:
                    source = kept_if_possible(origin)
                    spec = ModelSpec(key._replace(digest=source.identify().digest), source)
                    if self.entries.get(name) is entry:
                        self._install(replace(entry.version, replicas=[spec]))

    def _store(self, name: str) -> None:
        entry = self.entries[name]
        self.stored.remember(StoredName(entry.version, entry.is_published))

    @contextmanager
    def _turn(self, name: str, patience: Patience) -> Iterator[None]:
        lock = self._changing[name]
        while not lock.acquire(timeout=seconds_left(patience.deadline, _LOCK_CHECK_SECONDS)):
            patience.check(name)
        try:
            yield
        finally:
            lock.release()

    def _change(self, version: Version, patience: Patience, is_update: bool) -> None:
        """Loads the version for the name and for each kind of follower, and then switches."""
        prepared: dict[Overlay, Hold] = {}
        try:
            for overlay in version.own_overlays:  # Replicas load side by side.
                prepared[overlay] = self._start_loading(version, overlay, is_update)
            for overlay, hold in prepared.items():
                self._make_ready(hold, version, overlay, patience, is_update)
            entry = self.entries.get(version.name)
            while True:
                if entry and not version.has_same_models(entry.version):
                    self._await_workers(version.name, patience)
                with self._models.changed:
                    patience.check(version.name)
                    wanted = {hold.overlay for hold in self._followers(version.name)}
                    missing = [
                        o for o in wanted - prepared.keys() if o is not None and version.suits(o)
                    ]
                    if not missing:
                        patience.settle(version.name, version.number)
                        departure = self._install(version, is_update)
                        break
                for overlay in missing:
                    prepared[overlay] = hold = self._start_loading(version, overlay, is_update)
                    with suppress(Error):  # One follower's options must not hold up the name.
                        self._make_ready(hold, version, overlay, patience, is_update)
        finally:
            for hold in prepared.values():
                self._models.release(hold)
        departure.await_switch()

    def _await_workers(self, name: str, patience: Patience) -> None:
        """A switch cannot be undone, and ends only once the followers' workers have obeyed it.

        So it begins only when each of them has just answered, or has died.
        """
        with self._models.changed:
            workers = {hold.replica.worker for hold in self._followers(name) if hold.replica}
        pings = [worker.submit(control.Ping()) for worker in workers]
        while wait(pings, seconds_left(patience.deadline, _LOCK_CHECK_SECONDS)).not_done:
            patience.check(name, ", since the worker of its present version does not answer")

    def _start_loading(self, version: Version, overlay: Overlay, is_update: bool) -> Hold:
        hold = Hold(name=version.name, version=version.number, is_passing=True)
        with self._models.changed:
            predecessor = self._predecessor(version.name, overlay, is_update)
            self._models.attach(hold, *version.spec_for(overlay), predecessor)
        return hold

    def _predecessor(self, name: str, overlay: Overlay, is_update: bool) -> Predecessor | None:
        if (entry := self.entries.get(name)) and entry.version.suits(overlay):
            model = self._models.loaded.get(entry.version.spec_for(overlay).key)
            return Predecessor(model.replica, is_update) if model and model.replica else None
        return None

    def _make_ready(
        self, hold: Hold, version: Version, overlay: Overlay, patience: Patience, is_update: bool
    ) -> None:
        give_up_at = monotonic() + _RETRY_SECONDS
        for tries_left in reversed(range(_MOST_TRIES)):
            try:
                self._models.attach(hold, *version.spec_for(overlay))
                replica = self._models.await_ready(hold, patience.deadline, patience.is_wanted)
                check_feature_level(replica.interface.feature_level, version.feature_level)
                old = is_update and self._predecessor(version.name, overlay, is_update)
                if old and not is_same_interface(old.replica.interface, replica.interface):
                    raise InvalidArgumentError(
                        f"these weights would change the shapes of {version.name!r}; publish a file"
                    )
                if not version.is_object and replica.number not in replica.worker.answered:
                    _warm(replica, patience)
            except DeadObjectError as error:
                if not tries_left or monotonic() > give_up_at:
                    raise DeadObjectError(str(error), was_running=True) from None
            else:
                return

    def _install(self, version: Version, is_update: bool = False) -> Departure:
        """Makes it the name's version. Every burst that is opened after this runs it."""
        with self._models.changed:
            entry = self.entries.get(version.name) or Entry(version)
            holds = [Hold(name=version.name) for _ in version.replicas]
            for hold, overlay in zip(holds, version.own_overlays, strict=True):
                self._attach(hold, version, overlay)
            departure, is_new = Departure(self._models), not version.has_same_models(entry.version)
            for hold in self._followers(version.name):
                self._move(hold, version, departure, is_update)
            for model in entry.models if entry.version.is_object else ():
                if replica := model.replica:
                    command = control.SetCallTimeout(replica.number, version.call_timeout)
                    replica.worker.post(command)
            leaving, old_holds = (entry.models if is_new else []), entry.holds
            entry.version, entry.holds = version, holds
            entry.departing += leaving
            self.entries[version.name] = entry
            departure.start(old_holds, lambda: _fold_counters(entry, leaving))
            if is_new or not old_holds:
                level = logging.DEBUG if is_update else logging.INFO
                _log.log(level, "%r is at version %d", version.name, version.number)
            return departure

    def _move(self, hold: Hold, version: Version, departure: Departure, is_update: bool) -> None:
        assert hold.overlay is not None
        assert hold.model
        if not version.suits(hold.overlay):
            departure.dismiss(hold)
            return self._models.release(hold)
        key = version.spec_for(hold.overlay).key
        if key != hold.model.key:
            successor = self._models.loaded.get(key)
            replica = successor.replica if successor and is_update else None
            departure.move(hold, replica, version.number)
        try:
            return self._attach(hold, version, hold.overlay)
        except Error:  # There are too many models. Its client is told when it prepares again.
            return self._models.release(hold)

    def _attach(self, hold: Hold, version: Version, overlay: Overlay) -> None:
        self._models.attach(hold, *version.spec_for(overlay))
        hold.version = version.number
        if hold.idle_limit != math.inf or not hold.client:
            hold.idle_limit = version.idle_limit

    def _all_holds(self, name: str) -> list[Hold]:
        return [*self.entries[name].holds, *self._followers(name)]

    def _followers(self, name: str) -> list[Hold]:
        holds = (hold for model in self._models.loaded.values() for hold in model.holds)
        return [hold for hold in holds if hold.name == name and hold.overlay is not None]


def kept_if_possible(source: Source) -> Source:
    """For a file that the driver is told to serve. It is served even if it cannot be copied."""
    source.identify()
    try:
        return snapshot(source)
    except Error as error:
        _log.warning("%r will not outlive its file: %r", source.name, str(error))
        return source


def _warm(replica: Replica, patience: Patience) -> None:
    seconds = seconds_left(patience.deadline, _LONGEST_WARMING_SECONDS)
    try:
        replica.worker.call(control.Warm(replica.number), deadline_after(seconds))
    except MissedDeadlineError:
        pass  # A slow model is still sound.
    except DeadObjectError as error:
        raise DeadObjectError(f"{error} in a trial run of {replica.file.label}") from None


def _fold_counters(entry: Entry, models: Iterable[LoadedModel]) -> None:
    for model in models:
        entry.departing.remove(model)
        entry.past_counters += model.counters
        entry.past_restarts += model.restarts
