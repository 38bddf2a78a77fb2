"""The losses of state of which the protocol's callers have yet to be told."""

from collections import OrderedDict
from collections.abc import Collection, Hashable

from nnburst_shared.calls.stakes import Stake
from nnburst_shared.contract.errors import StateLostError

# A sequence that has been forgotten is still refused, as one that has not begun.
_MOST_EXPIRED = 1 << 14


class Losses:
    def __init__(self) -> None:
        self._expired: OrderedDict[int, None] = OrderedDict()
        """By their hashes, since an id may be a long text."""
        self._stakes: dict[str, Stake] = {}
        """By name. The protocol does not tell callers apart, so they count as one."""

    def note_expired(self, sequence: Hashable) -> None:
        self._expired[hash(sequence)] = None
        if len(self._expired) > _MOST_EXPIRED:
            self._expired.popitem(last=False)

    def take_expired(self, sequence: Hashable) -> bool:
        """True only once."""
        return self._expired.pop(hash(sequence), True) is None

    def note_answer(self, name: str, stake: Stake) -> None:
        self._stakes[name] = stake

    def check_stake(self, name: str, found: Stake) -> None:
        """Raises for one request only, if the model has lost the state that its callers share."""
        earlier = self._stakes.get(name)
        if earlier and earlier.is_lost_in(found) and self._stakes.pop(name, None):
            raise StateLostError(earlier.describe_loss("went with its worker"))

    def keep_only(self, names: Collection[str]) -> None:
        for name in self._stakes.copy().keys() - names:
            self._stakes.pop(name, None)
