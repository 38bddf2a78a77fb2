"""What a caller's answered calls have left in a worker, and whether a later worker has it too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..contract.types import COMMON_STATE

OWN = "own"
"""The state of one prepared model. No other has it."""


class Stake(NamedTuple):
    state: str = ""
    """OWN, or the name of a state that all clients share, or "" if calls leave nothing."""
    version: int = 0
    """The version of a name that gave the latest answer."""

    @classmethod
    def of(cls, is_stateful: bool, engine_facts: Mapping[str, Any], version: int) -> "Stake":
        return cls(OWN if is_stateful else engine_facts.get(COMMON_STATE, ""), version)

    def is_lost_in(self, later: "Stake") -> bool:
        """A new version is meant to have new generators, so it misses only a caller's own state."""
        is_other = self.state not in ("", later.state)
        return self.state == OWN or (is_other and self.version == later.version)

    def describe_loss(self, cause: str) -> str:
        what = "state" if self.state == OWN else "seeded random numbers or profile"
        return f"the model's {what} {cause}; the next call starts afresh"
