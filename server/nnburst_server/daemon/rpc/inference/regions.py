"""The system shared memory that clients have registered."""

import itertools
import threading
from typing import NamedTuple

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError, past_limit
from nnburst_shared.contract.types import Pool
from nnburst_shared.system.segments import Segment

tokens = itertools.count()
"""For every pool that the daemon's own bursts use."""


class RegisteredRegion(NamedTuple):
    key: str
    offset: int
    size: int
    token: int

    @property
    def pool(self) -> Pool:
        return Pool(self.key, self.offset + self.size)


class Regions:
    """The protocol has no sessions, so a region stays until somebody unregisters it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_name: dict[str, RegisteredRegion] = {}

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        if not name or not size:
            raise InvalidArgumentError("a region needs a name and a size")
        region = RegisteredRegion(key, offset, size, next(tokens))
        Segment.attach(region.pool)
        with self._lock:
            if name in self._by_name:
                raise InvalidArgumentError(f"the region {name!r} is already registered")
            if len(self._by_name) >= limits.POOLS_PER_CLIENT:
                raise past_limit("regions", len(self._by_name) + 1, limits.POOLS_PER_CLIENT)
            self._by_name[name] = region

    def unregister(self, name: str) -> None:
        with self._lock:
            self._by_name = {n: r for n, r in self._by_name.items() if name not in ("", n)}

    def get(self, name: str) -> RegisteredRegion:
        if not (region := self._by_name.get(name)):
            raise InvalidArgumentError(f"no shared memory region is registered as {name!r}")
        return region

    def all(self) -> dict[str, RegisteredRegion]:
        return self._by_name.copy()
