"""A workspace's two pools, and the calls that have been placed in them."""

import weakref
from collections.abc import Hashable

from nnburst_shared.calls.layout import FIXED, GROWABLE, Region, pool_size
from nnburst_shared.contract.errors import Error

from .. import hal
from .copying import Copier
from .placed_call import PlacedCall

MOST_PLACED_CALLS = 256


class Pools:
    def __init__(self) -> None:
        self.memory: dict[str, hal.Memory] = {}
        self.calls: dict[Hashable, PlacedCall] = {}
        self.templates: dict[tuple[str, ...], tuple[hal.Execution, Copier]] = {}
        """For each choice of outputs, a call that has run, and that others can run as."""
        self.rooms: dict[Hashable, int] = {}
        self.capacities: dict[str, int] = {}

    def place(self, key: Hashable, call: PlacedCall) -> None:
        if not self._has_room(FIXED, size := call.layout.fixed_size):
            self.calls.clear()
            self.templates.clear()
            try:
                self._replace(FIXED, size)
            except Error:
                self.rooms.clear()  # Or one input too large for /dev/shm would fail all others.
                raise
        elif len(self.calls) >= MOST_PLACED_CALLS:
            # Copied, since a finaliser may remove a call at any moment.
            self.calls.pop(next(iter(self.calls.copy())), None)
        call.use_fixed_pool(self.memory[FIXED])
        self.calls[key] = call

    def place_growable(self, call: PlacedCall) -> None:
        if not (size := call.layout.place_growable(self.capacities)):
            return
        if not self._has_room(GROWABLE, size):
            self.unbind()
            try:
                self._replace(GROWABLE, size)
            except Error:
                self.capacities = {}  # Or one result too large for /dev/shm would fail all others.
                raise
        call.use_growable_pool(self.memory[GROWABLE])

    def lent_region(self, key: Hashable, pool: hal.Memory, offset: int, length: int) -> Region:
        """A region of the caller's own memory, for the call that is placed under `key`."""
        pools = weakref.ref(self)

        def forget(_: object) -> None:  # The call must not keep a freed array's pool mapped.
            if alive := pools():
                alive.calls.pop(key, None)

        return Region(weakref.ref(pool, forget), offset, length)

    def unbind(self) -> None:
        self.templates.clear()
        for call in self.calls.copy().values():
            call.execution = None

    def drop(self, kind: str) -> None:
        if pool := self.memory.pop(kind, None):
            pool.close()

    def close(self) -> None:
        self.unbind()
        self.calls.clear()
        for pool in self.memory.copy().values():
            pool.close()

    def _has_room(self, kind: str, size: int) -> bool:
        return kind in self.memory and self.memory[kind].size >= size

    def _replace(self, kind: str, size: int) -> None:
        self.drop(kind)
        self.memory[kind] = hal.Memory(pool_size(size))
