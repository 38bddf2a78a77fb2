"""What a caller's answered calls have left in a worker, and whether a later worker has it too."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..contract.types import COMMON_STATE

_OWN = "own:"


class Stake(NamedTuple):
    state: str = ""
    """Equal only for the very same state. Empty for a model whose calls leave nothing."""
    version: int = 0
    """The version of a name that gave the latest answer."""

    @classmethod
    def of(cls, is_stateful: bool, engine_facts: Mapping[str, Any], version: int) -> "Stake":
        """For a model that has just been prepared."""
        if is_stateful:
            return cls(_OWN + os.urandom(8).hex(), version)
        return cls(engine_facts.get(COMMON_STATE, ""), version)

    @property
    def is_own(self) -> bool:
        """Whether it is one prepared model's state, and not that of all who share the model."""
        return self.state.startswith(_OWN)

    def is_lost_in(self, later: "Stake") -> bool:
        """A new version is meant to have new generators, so only a caller's own state is missed."""
        is_missed = self.is_own or self.version == later.version
        return self.state not in ("", later.state) and is_missed

    def describe_loss(self, cause: str) -> str:
        what = "state" if self.is_own else "seeded random numbers or profile"
        return f"the model's {what} {cause}; the next call starts afresh"


LOST = Stake(_OWN)
"""No model has it."""
