"""Knows which threads are running a call, and lets one run alone."""

import threading
from time import monotonic

from nnburst_shared.channel.mailbox import RUN_ALONE
from nnburst_shared.system.weak_bag import WeakBag

_HELD_UP_SECONDS = 0.001


class ExclusiveRunGate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.alone: GateHandle | None = None
        self.members: WeakBag[GateHandle] = WeakBag()

    def longest_run_seconds(self) -> float:
        starts = [start for handle in self.members if (start := handle.running_since)]
        return monotonic() - min(starts) if starts else 0.0


class GateHandle:
    """One thread's."""

    __slots__ = ("__weakref__", "_all", "running_since")

    def __init__(self, gate: ExclusiveRunGate) -> None:
        self._all = gate
        self.running_since = 0.0
        gate.members.add(self)

    def begin(self, mode: int) -> None:
        """Holds a call back while another runs alone, and one that runs alone until it is."""
        gate = self._all
        self.running_since = monotonic()  # Before the check, so that a later RUN_ALONE waits.
        if gate.alone or mode == RUN_ALONE:
            self._wait(mode)

    def is_held_up(self) -> bool:
        """Whether it is in a call that has already proved not to be a quick one."""
        return 0 < self.running_since < monotonic() - _HELD_UP_SECONDS

    def end(self) -> None:
        gate = self._all
        self.running_since = 0.0
        if gate.alone:
            with gate.changed:
                if gate.alone is self:
                    gate.alone = None
                gate.changed.notify_all()

    def _wait(self, mode: int) -> None:
        gate = self._all
        with gate.changed:
            self.running_since = 0.0
            gate.changed.notify_all()
            gate.changed.wait_for(lambda: not gate.alone)
            if mode == RUN_ALONE:
                gate.alone = self
                gate.changed.wait_for(lambda: not any(t.running_since for t in gate.members))
            self.running_since = monotonic()
