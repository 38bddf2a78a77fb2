"""The parts and streams that clients refer to. No I/O."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple


class Held(NamedTuple):
    value: Any
    """A part, or a `Stream`."""
    is_stream: bool
    has_path: bool
    """Whether it could be found again in an object that was built anew."""
    holder: "Holder"
    call: int
    """The number of the call whose reply had it."""


class Holder:
    """What one client holds."""

    def __init__(self) -> None:
        self.held: dict[int, Held] = {}
        self.streams = 0
        self.has_gone = False

    def numbers_in(self, dropped: Iterable[int]) -> list[int]:
        """Those that it still holds. A negative number stands for all that a call has returned."""
        numbers = [number for number in dropped if number in self.held]
        if calls := {-number for number in dropped if number < 0}:
            numbers += [number for number, held in self.held.items() if held.call in calls]
        return numbers


class Holdings:
    """Of all clients, since a forked child uses its parent's parts."""

    def __init__(self) -> None:
        self._all: dict[int, Held] = {}
        self._references: Counter[int] = Counter()
        self.get = self._all.get

    def is_held(self, value: object) -> bool:
        return id(value) in self._references

    def add(self, number: int, held: Held) -> None:
        self._all[number] = held.holder.held[number] = held
        self._references[id(held.value)] += 1
        held.holder.streams += held.is_stream

    def remove(self, number: int) -> None:
        if held := self._all.pop(number, None):
            del held.holder.held[number]
            held.holder.streams -= held.is_stream
            self._references[key := id(held.value)] -= 1
            if not self._references[key]:
                del self._references[key]
