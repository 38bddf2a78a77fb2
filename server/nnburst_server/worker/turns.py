"""Knows which threads are running a call, and lets one run alone."""

import threading
from time import monotonic

from nnburst_shared.channel.mailbox import RUN_ALONE
from nnburst_shared.weak_bag import WeakBag

_HELD_UP_SECONDS = 0.001


class Turns:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.alone: Turn | None = None
        self.members: WeakBag[Turn] = WeakBag()

    def longest_run_seconds(self) -> float:
        starts = [start for turn in self.members if (start := turn.running_since)]
        return monotonic() - min(starts) if starts else 0.0


class Turn:
    """One thread's."""

    __slots__ = ("__weakref__", "_all", "running_since")

    def __init__(self, turns: Turns) -> None:
        self._all = turns
        self.running_since = 0.0
        turns.members.add(self)

    def begin(self, mode: int) -> None:
        """Holds a call back while another runs alone, and one that runs alone until it is."""
        turns = self._all
        self.running_since = monotonic()  # Before the check, so that a later RUN_ALONE waits.
        if turns.alone or mode == RUN_ALONE:
            self._wait(mode)

    def is_held_up(self) -> bool:
        """Whether it is in a call that has already proved not to be a quick one."""
        return 0 < self.running_since < monotonic() - _HELD_UP_SECONDS

    def end(self) -> None:
        turns = self._all
        self.running_since = 0.0
        if turns.alone:
            with turns.changed:
                if turns.alone is self:
                    turns.alone = None
                turns.changed.notify_all()

    def _wait(self, mode: int) -> None:
        turns = self._all
        with turns.changed:
            self.running_since = 0.0
            turns.changed.notify_all()
            turns.changed.wait_for(lambda: not turns.alone)
            if mode == RUN_ALONE:
                turns.alone = self
                turns.changed.wait_for(lambda: not any(t.running_since for t in turns.members))
            self.running_since = monotonic()
