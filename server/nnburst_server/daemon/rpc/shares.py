"""What the callers of one side may hold: those on the Unix socket, or those on the TCP ports.

Other hosts get a fixed part of all that the driver has, so they cannot use up what local clients
need. docs/operations.md has the table.
"""

import os
import queue
import threading

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import ResourceExhaustedError
from nnburst_shared.system import capacity
from nnburst_shared.system.ownership import SHM_DIRECTORY
from nnburst_shared.system.segments import Segment
from nnburst_shared.system.weak_bag import WeakBag

from .bodies import Budget

_LOCAL_CALLS, _REMOTE_CALLS = 1024, 256
_REMOTE_PART_OF_SHM = 0.75


class Share:
    def __init__(self, ports: int = 0) -> None:
        """`ports` is the number of TCP ports that divide it. Without any, it is the local one."""
        self.is_local = not ports
        descriptors, threads = capacity.descriptors(), capacity.threads()
        if self.is_local:
            self.connections = descriptors * 3 // 8
            self.sequences = limits.SEQUENCES
            self.calls = _least(_LOCAL_CALLS, threads // 4)
            turns = _least(_LOCAL_CALLS, descriptors // 4)
        else:
            self.connections = _least(limits.CONNECTIONS, descriptors // 4 // ports)
            self.sequences = _least(limits.SEQUENCES, descriptors // 4)
            self.calls = _least(_REMOTE_CALLS, threads // 16)
            turns = _least(_REMOTE_CALLS * ports, descriptors // 16)
        self.streams = _least(limits.OPEN_STREAMS, threads // 4)
        self.watches = _least(limits.WATCHES, threads // 16)
        self.inflated = Budget()
        self.turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        """One for each further call without state that may have a burst now."""
        for _ in range(turns):
            self.turns.put(None)
        self._lock = threading.Lock()
        self._pools: WeakBag[Segment] = WeakBag()

    def create_pool(self, size: int) -> Segment:
        if self.is_local:
            return Segment.create(size)
        with self._lock:
            space = os.statvfs(SHM_DIRECTORY)  # No blocks means no limit.
            most = int(_REMOTE_PART_OF_SHM * space.f_blocks * space.f_frsize)
            if most and size > (free := most - sum(pool.size for pool in self._pools)):
                raise ResourceExhaustedError(
                    f"{SHM_DIRECTORY} is too small: {size} bytes needed, and {free} of the {most} "
                    "for other hosts are free; try again later, or enlarge it (Docker: --shm-size)"
                )
            self._pools.add(pool := Segment.create(size))
        return pool


def _least(stated: int, affordable: int) -> int:
    return max(1, min(stated, affordable))
