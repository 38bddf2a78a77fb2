"""What the catalogue keeps for one name."""

from dataclasses import dataclass, field

from ...statistics.counters import Counters
from .loaded_model import Hold, LoadedModel
from .object_states import ObjectStates
from .versions import Version


@dataclass
class Entry:
    version: Version
    holds: list[Hold] = field(default_factory=list)
    """The name's own: one for each replica."""
    is_published: bool = False
    """By a client, and not from the driver's command line."""
    departing: list[LoadedModel] = field(default_factory=list)
    past_counters: Counters = field(default_factory=Counters)
    past_restarts: int = 0
    states: ObjectStates = field(default_factory=ObjectStates)
    """For a model. Only its folder and its spare are used."""

    @property
    def models(self) -> list[LoadedModel]:
        return [hold.model for hold in self.holds if hold.model]

    def totals_before(self) -> tuple[Counters, int]:
        """The counters and the restarts of its earlier versions."""
        leaving = [model for model in self.departing if model not in self.models]
        counters = sum((model.counters for model in leaving), self.past_counters)
        return counters, self.past_restarts + sum(model.restarts for model in leaving)
