"""Tells `nnburst status` why calls have run alone. No I/O."""

from collections.abc import Sequence

from nnburst_shared.objects.messages import (
    NO_ROWS,
    NOT_COMPARABLE,
    NOT_PADDABLE,
    UNEQUAL_ROWS,
    BatchKey,
)

from ...statistics.counters import Counters
from .exchange import Exchange

FIRST = "ran alone to show the form of its result"
_UNMATCHED = "found no waiting call with which it fitted into max_batch"
_OBSTACLES = {
    NO_ROWS: "got no rows in {}; pass a list, an array, a tensor or a DataFrame",
    UNEQUAL_ROWS: "got different numbers of rows within {}",
    NOT_PADDABLE: "got a list where `pad` needs an array or a tensor",
    NOT_COMPARABLE: "got an array from `empty`, or another value that cannot be compared, "
    "besides the rows in {}",
}
_MOST_REASONS = 64


class LoneCalls:
    """`ran_alone` counts every reason. `unbatched_reason` has one that a user could act on."""

    def __init__(self, counters: Counters, batched: dict[str, Sequence[Sequence[str]]]) -> None:
        self._counters = counters
        self._methods = [(name, ", ".join(map(repr, rows))) for name, (_, rows) in batched.items()]
        self._latest: dict[int, Exchange] = {}
        """By method, the call that came last, while it waits."""
        self._passing = ""

    def note_arrival(self, exchange: Exchange) -> None:
        key = exchange.key
        exchange.difference = ""
        if (other := self._latest.get(key.method)) and other.key[3:] != key[3:]:
            other.difference = exchange.difference = _difference(other.key, key)
        self._latest[key.method] = exchange

    def note_start(self, exchange: Exchange) -> None:
        if self._latest.get(method := exchange.key.method) is exchange:
            del self._latest[method]

    def note_batch(self, size: int) -> None:
        self._counters.count_batches(size)
        if self._passing and self._counters.unbatched_reason == self._passing:
            self._counters.unbatched_reason = self._passing = ""

    def note_fault(self, key: BatchKey, fault: str) -> None:
        self._counters.unbatched_reason = self._describe(key, fault)

    def count(self, exchange: Exchange, fault: str, reason: str) -> None:
        """A `fault` keeps every call of its kind apart, and a `reason` only this one."""
        counters, key = self._counters, exchange.key
        fault = _OBSTACLES.get(key.state, fault)
        passing = reason if reason not in ("", FIRST) else exchange.difference
        text = self._describe(key, fault or passing or reason or _UNMATCHED)
        if fault:
            counters.unbatched_reason = text
        elif passing and counters.unbatched_reason in ("", self._passing):
            counters.unbatched_reason = self._passing = text
        if text in counters.ran_alone or len(counters.ran_alone) < _MOST_REASONS:
            counters.ran_alone[text] = counters.ran_alone.get(text, 0) + 1

    def _describe(self, key: BatchKey, reason: str) -> str:
        if not 0 < key.method <= len(self._methods):
            return "the method is not in `batched`"
        name, arguments = self._methods[key.method - 1]
        return f"{name} {reason.format(arguments) if key.state in _OBSTACLES else reason}"


def _difference(one: BatchKey, other: BatchKey) -> str:
    if one.of_others != other.of_others:
        return "differed from a waiting call in an argument that `batched` does not name as rows"
    if one.of_rows != other.of_rows:
        return "differed from a waiting call in the types or shapes of its rows; see `pad`"
    return "differed too much from a waiting call in its padded lengths"
