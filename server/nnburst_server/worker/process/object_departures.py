"""Lets the followers of a replaced object finish. Their new calls go to the next version anyway."""

import threading
import time
from collections.abc import Callable, Collection

from nnburst_shared.contract.errors import DeadObjectError

from ..channel.end import Channel
from .models import WorkerModels

# Also the time for a call whose client had just chosen this version to arrive.
_PAUSE_SECONDS = 0.05


class ObjectDepartures:
    def __init__(self, models: WorkerModels, awaits_burst: Callable[[int], bool]) -> None:
        self.lock = threading.Lock()
        """Held while a burst is opened."""
        self._models, self._awaits_burst = models, awaits_burst
        self._departed: set[int] = set()

    def check_present(self, owner: int) -> None:
        if owner in self._departed:
            raise DeadObjectError("the name has changed; prepare it again")

    def see_off(self, owners: Collection[int]) -> None:
        """Closes each one's bursts once it has no call and no stream. It waits for all."""
        while staying := set(owners) - self._departed:
            time.sleep(_PAUSE_SECONDS)
            with self.lock:
                self._departed.update(filter(self._dismiss_if_done, staying))

    def _dismiss_if_done(self, owner: int) -> bool:
        posted = {channel: channel.posted for channel in self._models.channels_of([owner])}
        if (
            any(map(_is_busy, posted))
            or self._awaits_burst(owner)
            or self._models.is_reading(owner)
        ):
            return False
        for channel, sequence in posted.items():
            channel.dismiss(sequence)
        return True


def _is_busy(channel: Channel) -> bool:
    burst = channel.burst
    return channel.has_call() or (burst.has_uncollected_results and burst.is_wanted)
