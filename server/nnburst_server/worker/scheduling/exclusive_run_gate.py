"""Knows which threads are running a call, and lets a call run while no other does."""

import threading
from time import monotonic

from nnburst_shared.channel.mailbox import RUN_ALONE
from nnburst_shared.system.weak_bag import WeakBag

_HELD_UP_SECONDS = 0.001


class ExclusiveRunGate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.owner: GateHandle | None = None
        """The thread that runs alone, or is waiting to."""
        self.handles: WeakBag[GateHandle] = WeakBag()

    def longest_run_seconds(self) -> float:
        starts = [start for handle in self.handles if (start := handle.running_since)]
        return monotonic() - min(starts) if starts else 0.0


class GateHandle:
    """One thread's handle on the gate."""

    __slots__ = ("__weakref__", "gate", "running_since")

    def __init__(self, gate: ExclusiveRunGate) -> None:
        self.gate = gate
        self.running_since = 0.0
        gate.handles.add(self)

    def begin(self, mode: int) -> None:
        """Waits while another call runs alone. With RUN_ALONE, also waits for all others to end."""
        gate = self.gate
        self.running_since = monotonic()  # Before the check, so that a later RUN_ALONE waits.
        if not gate.owner and mode != RUN_ALONE:
            return
        with gate.changed:
            self.running_since = 0.0
            gate.changed.notify_all()
            gate.changed.wait_for(lambda: not gate.owner)
            if mode == RUN_ALONE:
                gate.owner = self
                gate.changed.wait_for(lambda: not any(h.running_since for h in gate.handles))
            self.running_since = monotonic()

    def is_held_up(self) -> bool:
        """Whether the thread's call has run too long to count as a quick one."""
        return 0 < self.running_since < monotonic() - _HELD_UP_SECONDS

    def end(self) -> None:
        gate = self.gate
        self.running_since = 0.0
        if gate.owner:
            with gate.changed:
                if gate.owner is self:
                    gate.owner = None
                gate.changed.notify_all()
