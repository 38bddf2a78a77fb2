"""Which models give up their memory, so that others fit. No I/O."""

from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Resident(NamedTuple, Generic[T]):
    model: T
    size: int
    used_at: float
    may_go_at: float
    """A new one stays a moment, so that those who have waited for it get their answers."""


def choose_victims(residents: Iterable[Resident[T]], needed: float, now: float) -> list[T]:
    """The least recently used. If they free too little, the rest may follow later."""
    victims = []
    for resident in sorted(residents, key=lambda resident: resident.used_at):
        if needed > 0 and resident.may_go_at <= now:
            victims.append(resident.model)
            needed -= resident.size
    return victims
