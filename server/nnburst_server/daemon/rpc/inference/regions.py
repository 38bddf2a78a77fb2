"""The system shared memory that clients have registered."""

import itertools
import os
import threading
from typing import NamedTuple

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError, past_limit
from nnburst_shared.contract.types import Pool
from nnburst_shared.system.ownership import SHM_DIRECTORY
from nnburst_shared.system.segments import Segment

tokens = itertools.count()
"""For every pool that the daemon's own bursts use."""


class RegisteredRegion(NamedTuple):
    key: str
    offset: int
    size: int
    token: int
    inode: int

    @property
    def pool(self) -> Pool:
        return Pool(self.key, self.offset + self.size)

    @property
    def is_deleted(self) -> bool:
        try:
            return os.stat(f"{SHM_DIRECTORY}/{self.key.lstrip('/')}").st_ino != self.inode
        except FileNotFoundError:
            return True


class Regions:
    """The protocol has no sessions, so a region stays until it is unregistered or deleted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_name: dict[str, RegisteredRegion] = {}

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        if not name or not size:
            raise InvalidArgumentError("a region needs a name and a size")
        inode = Segment.attach(Pool(key, offset + size)).inode
        region = RegisteredRegion(key, offset, size, next(tokens), inode)
        with self._lock:
            if name in self._by_name and not self._by_name[name].is_deleted:
                raise InvalidArgumentError(f"the region {name!r} is already registered")
            if len(self._by_name) >= limits.POOLS_PER_CLIENT:
                raise past_limit("regions", len(self._by_name) + 1, limits.POOLS_PER_CLIENT)
            self._by_name[name] = region

    def unregister(self, name: str) -> None:
        with self._lock:
            self._by_name = {n: r for n, r in self._by_name.items() if name not in ("", n)}

    def forget_deleted(self) -> None:
        """Or the workers would keep the memory of every client that has died."""
        if gone := {region.token for region in self.all().values() if region.is_deleted}:
            with self._lock:
                self._by_name = {n: r for n, r in self._by_name.items() if r.token not in gone}

    def get(self, name: str) -> RegisteredRegion:
        if not (region := self._by_name.get(name)):
            raise InvalidArgumentError(
                f"no shared memory region is registered as {name!r}, or its segment is deleted"
            )
        return region

    def all(self) -> dict[str, RegisteredRegion]:
        return self._by_name.copy()
