"""What the kernel tells about the memory of workers."""

import math
import re
from contextlib import suppress
from pathlib import Path
from time import monotonic

# A large process takes a while to die.
_RECENT_SECONDS = 5.0
_KERNEL_COUNTS = "/proc/vmstat"


def proportional_bytes(pid: int) -> int:
    """A process's memory, with its share of the pages that others have too."""
    return _read_number(f"/proc/{pid}/smaps_rollup", b"Pss:") << 10


class OutOfMemoryKills:
    """The kernel does not say why it has sent SIGKILL, but it counts its kills for memory."""

    def __init__(self) -> None:
        self._count = self._read()
        self._latest = -math.inf

    def look(self) -> bool:
        """Returns whether there has just been one. Call it often, so that it knows when."""
        if (count := self._read()) != self._count:
            self._count, self._latest = count, monotonic()
        return monotonic() - self._latest < _RECENT_SECONDS

    def _read(self) -> int:
        return _read_number(_KERNEL_COUNTS, b"oom_kill")


def _read_number(path: str, key: bytes) -> int:
    with suppress(OSError):
        if found := re.search(rb"^%b +(\d+)" % key, Path(path).read_bytes(), re.MULTILINE):
            return int(found[1])
    return 0
