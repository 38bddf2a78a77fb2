"""Turns the models of the command line and the config file into names, and keeps them in step."""

import argparse
import hashlib
import json
import logging
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from nnburst_shared.contract import wire
from nnburst_shared.contract.devices import device_name
from nnburst_shared.contract.errors import Error, InvalidArgumentError, MissedDeadlineError
from nnburst_shared.contract.names import check_name
from nnburst_shared.contract.types import PrepareOptions
from nnburst_shared.contract.validation import check_feature_level
from nnburst_shared.objects.surroundings import Surroundings
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.paths import portable_model, search_path

from ..catalogue.loaded_model import Hold
from ..catalogue.names import kept_if_possible
from ..catalogue.object_sources import Caller, ObjectSource
from ..catalogue.patience import Patience
from ..catalogue.sources import Source, WeightOptions, store, upload
from ..catalogue.versions import ModelKey, ModelSpec, Version
from ..driver import Driver
from .config_file import Config, ModelTable

_log = logging.getLogger(__name__)


class _Wish(NamedTuple):
    """A name as it is configured."""

    keywords: dict[str, Any]
    digest: bytes
    sources: list[Source]

    def is_same(self, other: "_Wish") -> bool:
        is_equal = self.has_keywords(other.keywords) and self.digest == other.digest
        sources = *self.sources, *other.sources
        objects = (source for source in sources if isinstance(source, ObjectSource))
        return is_equal and not any(source.reads.changed_file() for source in objects)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.digest + _canonical(self.keywords).encode()).hexdigest()

    def has_keywords(self, keywords: Mapping[str, Any]) -> bool:
        return _canonical(self.keywords) == _canonical(keywords)


class ServedModels:
    def __init__(self, arguments: argparse.Namespace, config: Config) -> None:
        """It reads every file, so that a bad one stops the driver before anything starts."""
        self._given: dict[str, Source] = {}
        for name, path in map(_name_and_path, arguments.models):
            if name in self._given:
                raise _named_twice(name)
            found = portable_model(path)  # Workers open it too, so it must not be /dev/fd/N.
            self._given[name] = Source(found) if isinstance(found, str) else upload(found)
        for flag in () if arguments.models or arguments.config else _defaults(arguments):
            raise InvalidArgumentError(
                f"--{flag.replace('_', '-')} is for served models; name a MODEL, or leave it out"
            )
        self._applied: dict[str, _Wish] = {}
        self._applied = self._wishes(arguments, config)

    def start(self, driver: Driver) -> None:
        """Returns before they have loaded."""
        self._check_devices(driver, self._applied)
        configured = {name: wish.fingerprint for name, wish in self._applied.items()}
        for version, is_published in driver.names.stored.restore(
            driver.devices.named, lambda v: v.configured == configured.get(v.name, "")
        ):
            driver.names.serve(version, is_published)
            if version.is_object and (own := self._applied.get(version.name)):
                self._applied[version.name] = own._replace(sources=[s for _, s in version.replicas])
        for name, wish in self._applied.items():
            if name in driver.names.entries:
                continue
            driver.names.serve(version := _version(driver, name, wish))
            if wish.keywords.keys() & {"timeout", "feature_level"}:
                watch = partial(_enforce_limits, driver, version, wish.keywords.get("timeout"))
                threading.Thread(target=watch, daemon=True).start()

    def reload(self, driver: Driver, arguments: argparse.Namespace, config: Config) -> None:
        """If it raises, nothing has changed. A model that fails to load keeps its old version."""
        self._check_devices(driver, wishes := self._wishes(arguments, config))
        patience = Patience(None, lambda: not driver.stop_requested.is_set())
        for name in self._applied.keys() - wishes.keys():
            del self._applied[name]
            with suppress(InvalidArgumentError):  # A client has unpublished it.
                driver.names.unpublish(name, patience)
        for name, wish in wishes.items():
            if name in driver.names.entries and wish.is_same(self._applied.get(name, _NOTHING)):
                continue
            try:
                deadline = deadline_after(wish.keywords.get("timeout"))
                version = self._next_version(driver, name, wish)
                driver.names.publish(version, patience._replace(deadline=deadline), by_client=False)
                in_use = [spec.source for spec in version.replicas]
                self._applied[name] = wish._replace(sources=in_use) if version.is_object else wish
            except Error as error:
                _log.error("%r is not changed: %r", name, str(error))

    def _next_version(self, driver: Driver, name: str, wish: _Wish) -> Version:
        """If only its limits differ, it keeps its models, with their updates or their state."""
        earlier, entry = self._applied.get(name, _NOTHING), driver.names.entries.get(name)
        limits = dict.fromkeys(("timeout", "call_timeout", "idle_unload"))
        without_limits = earlier._replace(keywords=earlier.keywords | limits)
        if entry and without_limits.is_same(wish._replace(keywords=wish.keywords | limits)):
            return _version(driver, name, wish, entry.version)
        return _version(driver, name, wish)

    def _wishes(self, arguments: argparse.Namespace, config: Config) -> dict[str, _Wish]:
        for name in self._given.keys() & config.models.keys():
            raise _named_twice(name)
        tables = {name: ModelTable("", {}) for name in self._given} | dict(config.models)
        wishes = {}
        for name, (place, keywords) in tables.items():
            try:
                if "factory" in keywords:
                    wishes[name] = _Wish(keywords, b"", _object_sources(name, keywords, config))
                else:
                    wishes[name] = self._file_wish(name, _defaults(arguments) | keywords)
            except Error as error:
                prefix = f"{arguments.config!r}: {place}: " if place else ""
                raise type(error)(f"{prefix}{error}") from None
        return wishes

    def _file_wish(self, name: str, keywords: dict[str, Any]) -> _Wish:
        weights = WeightOptions.read(keywords.get("options", {}))
        source = self._given.get(name) or Source(keywords["path"], weights)
        try:
            return _Wish(keywords, source.identify().digest, [source])
        except Error as error:
            if not (earlier := self._applied.get(name, _NOTHING)).has_keywords(keywords):
                raise
            _log.warning("%r stays as it is: %r", name, str(error))
            return earlier

    def _check_devices(self, driver: Driver, wishes: Mapping[str, _Wish]) -> None:
        for name, wish in wishes.items():
            try:
                driver.devices.named(device_name(wish.keywords.get("device", "cpu")))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"the device of {name!r}: {error}") from None


_NOTHING = _Wish({"path": None}, b"", [])


def _name_and_path(word: str) -> tuple[str, str]:
    name, _, path = word.partition("=")
    if path and os.sep not in name and not os.path.lexists(word):
        return check_name(name), os.path.expanduser(path)
    return wire.encode_text(PurePath(word).stem), word


def _named_twice(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"two models would be served as {name!r}; rename one")


def _defaults(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {
        "device": arguments.device,
        "max_batch": arguments.max_batch,
        "state": dict(arguments.state),
    }
    return {keyword: value for keyword, value in given.items() if value}


def _canonical(keywords: Mapping[str, Any]) -> str:
    """A NaN would not equal itself, and 1 would equal true."""
    return json.dumps(keywords, sort_keys=True, default=repr)


def _object_sources(name: str, keywords: Mapping[str, Any], config: Config) -> list[Source]:
    from nnburst_shared.objects.plans import plan_object  # Slow to import.

    if keywords["factory"].startswith("__main__:"):
        raise InvalidArgumentError("the driver has no __main__ of yours; name the factory's module")
    own = {k: v for k, v in keywords.items() if k not in ("timeout", "call_timeout", "idle_unload")}
    path = [config.folder, *search_path()]
    plan = plan_object(partial(Surroundings, config.folder, path, {}), name=name, **own)
    stored, count = store(plan.content, (), is_model=False), len(plan.identities)
    caller = Caller(sys.executable, search_path(), dict(os.environ))
    first = ObjectSource(
        stored, plan.identities[0], plan.label, plan.terms, plan.code, count, caller
    )
    return list(first.with_twins(name))


def _version(driver: Driver, name: str, wish: _Wish, like: Version | None = None) -> Version:
    keywords, first = wish.keywords, wish.sources[0]
    is_object = isinstance(first, ObjectSource)
    options = PrepareOptions(
        keywords.get("threads", 0),
        _canonical(keywords["options"]) if keywords.get("options") else "",
        keywords.get("signature", ""),
        max_batch=int(first.terms["max_batch"])
        if isinstance(first, ObjectSource)
        else keywords.get("max_batch", 1),
        state=tuple(sorted(keywords.get("state", {}).items())),
        pad=() if is_object else tuple(sorted(keywords.get("pad", {}).items())),
    )
    device = driver.devices.named(
        device_name("cpu" if is_object else keywords.get("device", "cpu"))
    )
    specs = (
        like.replicas
        if like
        else [
            ModelSpec(ModelKey(source.identify().digest, device, options), source)
            for source in map(kept_if_possible, wish.sources)
        ]
    )
    return Version(
        name,
        specs,
        keywords.get("idle_unload"),
        like.origin if like else None if is_object else first,
        min(keywords.get("feature_level", driver.feature_level), driver.feature_level),
        keywords.get("call_timeout"),
        configured=wish.fingerprint,
    )


def _enforce_limits(driver: Driver, version: Version, timeout: float | None) -> None:
    """Takes a name away if its first version loads too slowly, or needs too high a level."""
    deadline, hold = deadline_after(timeout), Hold(name=version.name, version=version.number)
    try:
        for spec in version.replicas:
            driver.models.attach(hold, *spec)
            replica = driver.models.await_ready(hold, deadline, lambda: True)
            check_feature_level(replica.interface.feature_level, version.feature_level)
    except Error as error:
        entry = driver.names.entries.get(version.name)
        # A model that has failed by itself stays, and shows as failed.
        is_past_limit = hold.model or isinstance(error, MissedDeadlineError)
        if is_past_limit and entry and entry.version is version:
            _log.error("%r is not served: %r", version.name, str(error))
            driver.names.unpublish(version.name, Patience())
    finally:
        driver.models.release(hold)
