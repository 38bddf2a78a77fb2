"""What the kernel tells about the memory of workers, and of the machine."""

import functools
import math
import re
import sys
from contextlib import suppress
from pathlib import Path
from time import monotonic

from nnburst_shared.system.cgroups import cgroup_folders

from ...system.processes import read_of_threads, resident_bytes

# A large process takes a while to die.
_RECENT_SECONDS = 5.0
_KERNEL_COUNTS = "/proc/vmstat"
_MEMINFO_KEYS = b"MemTotal:", b"MemAvailable:"
_MOST_RESERVE = 1 << 30
# The limit, the use, and the lines of memory.stat for the page cache and its mapped part.
_CGROUP_FILES = (
    ("memory.max", "memory.current", (b"active_file", b"inactive_file", b"file_mapped")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        (b"total_active_file", b"total_inactive_file", b"total_mapped_file"),
    ),
)


def proportional_bytes(pid: int) -> int:
    """A process's memory, with its share of the pages that others have too. It is slow to read."""
    return _read_number(f"/proc/{pid}/smaps_rollup", b"Pss:") << 10


def family_of(parent: int) -> list[int]:
    """The process, and all that it has started."""
    family = [parent]
    for pid in family:
        for _, children in read_of_threads(pid, "children"):
            family += map(int, children.split())
    return family


class MemoryMeter:
    """The proportional bytes of a worker and the processes that it has started."""

    def __init__(self) -> None:
        self.pid = 0
        self._resident = self._proportional = 0

    def measure(self) -> int:
        family = family_of(self.pid)
        if abs((resident := sum(map(resident_bytes, family))) - self._resident) > resident // 100:
            self._resident, self._proportional = resident, sum(map(proportional_bytes, family))
        return self._proportional or self._resident  # Not every kernel tells the former.


def free_bytes(root: Path = Path("/")) -> int:
    """What may still be used before the machine or a cgroup is down to a small reserve."""
    total, available = (_read_number(root / "proc/meminfo", key) << 10 for key in _MEMINFO_KEYS)
    if not total:  # A sandbox hides it.
        total = available = sys.maxsize
    rooms = [(total, available)]
    for folder, (limit_file, use_file, keys) in _cgroup_files(root):
        with suppress(OSError, ValueError):  # It says "max".
            if (limit := int((folder / limit_file).read_bytes())) < total:
                used = int((folder / use_file).read_bytes())
                *cache, mapped = (_read_number(folder / "memory.stat", key) for key in keys)
                rooms.append((limit, limit - used + max(0, sum(cache) - mapped)))
    return min(room - min(size // 10, _MOST_RESERVE) for size, room in rooms)


@functools.cache
def _cgroup_files(root: Path) -> list[tuple[Path, tuple[str, str, tuple[bytes, ...]]]]:
    folders = cgroup_folders("memory", root)
    return [(f, files) for f in folders for files in _CGROUP_FILES if (f / files[0]).exists()]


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


def _read_number(path: str | Path, key: bytes) -> int:
    with suppress(OSError):
        if found := re.search(rb"^%b +(\d+)" % key, Path(path).read_bytes(), re.MULTILINE):
            return int(found[1])
    return 0
