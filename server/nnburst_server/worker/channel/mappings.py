"""The pools that one client has mapped in this worker."""

import threading
import weakref

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import past_limit
from nnburst_shared.contract.types import Pool
from nnburst_shared.system.segments import Segment


class ClientMappings:
    """Maps a pool once for all of a client's bursts, and keeps the client within its limits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._segments: weakref.WeakValueDictionary[tuple[int, int], Segment]
        self._segments = weakref.WeakValueDictionary()

    def attach(self, pool: Pool) -> Segment:
        with self._lock:
            others = [s.size for s in self._segments.values() if s.name != pool.name.lstrip("/")]
            if len(others) >= limits.POOLS_PER_CLIENT:
                raise past_limit("pools of one client", len(others) + 1, limits.POOLS_PER_CLIENT)
            if (total := sum(others) + pool.size) > limits.MEMORY_BYTES_PER_CLIENT:
                raise past_limit("bytes of one client", total, limits.MEMORY_BYTES_PER_CLIENT)
            segment = Segment.attach(pool)
            return self._segments.setdefault((segment.inode, segment.size), segment)
