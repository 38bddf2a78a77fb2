"""The catalogue as operators see it: a row for each model, under each name that it has."""

from typing import NamedTuple

from ...statistics.counters import Counters
from ..catalogue.loaded_model import LoadedModel
from ..driver import Driver


class Row(NamedTuple):
    name: str
    model: LoadedModel
    counters: Counters
    restarts: int
    """These two include a name's earlier versions."""
    version: int = 0
    is_passing: bool = False
    """Whether it is a version that is about to take its name, or has just lost it."""


def rows(driver: Driver) -> list[Row]:
    """Call it under the catalogue's lock."""
    return [row for model in driver.models.loaded.values() for row in _rows_of(model, driver)]


def _rows_of(model: LoadedModel, driver: Driver) -> list[Row]:
    found, entries = [], driver.names.entries
    versions = {(hold.name, hold.version) for hold in model.holds if hold.version}
    for name, number in sorted(versions):
        if (entry := entries.get(name)) and entry.version.number == number:
            is_first = entry.models[:1] == [model]
            counters, restarts = entry.totals_before() if is_first else (Counters(), 0)
            found.append(
                Row(name, model, counters + model.counters, restarts + model.restarts, number)
            )
    own = Row(model.name, model, model.counters, model.restarts)
    if versions and all(hold.version for hold in model.holds):
        name, number = max(versions)
        own = own._replace(name=f"{name} (other version)", version=number, is_passing=True)
    return found or [own]
