"""How long the caller of a change to a name waits for it."""

from collections.abc import Callable
from typing import NamedTuple

from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.system.clock import seconds_left


class Patience(NamedTuple):
    deadline: int | None = None
    is_wanted: Callable[[], bool] = lambda: True
    commit: Callable[[int], bool] = lambda version: True
    """Called just before the switch. Returns False if the caller has given up."""

    def check(self, name: str, cause: str = "") -> None:
        if not seconds_left(self.deadline) or not self.is_wanted():
            raise MissedDeadlineError(f"{name!r} was not changed by the deadline{cause}")

    def settle(self, name: str, version: int) -> None:
        if not self.commit(version):
            raise MissedDeadlineError(f"{name!r} was given up on")
