"""Limits are read from /proc and the cgroups, whatever a process or a cgroup is called.

The kernel keeps each file's form. So the input is its numbers, and the names that users choose.
"""

import math
import os
import struct
import tempfile
from pathlib import Path

from nnburst_server.contexts import host_facts
from nnburst_server.daemon.supervision import hangs, process_memory
from nnburst_shared.system import capacity

from .checks import rewrite

_NUMBERS = struct.Struct("=?5Q")
_folder = tempfile.TemporaryDirectory()
_ROOT = Path(_folder.name)


def seeds():
    names = b"", b"user.slice/a b:c.scope", b"a) R (b", "größe\r".encode(), b"\xff"
    for is_old in False, True:
        yield from (_NUMBERS.pack(is_old, 1 << 30, 1 << 20, 5, 150_000, 9) + n for n in names)
        yield _NUMBERS.pack(is_old, 0, 0, 0, 0, 0)


def run(data):
    is_old, *numbers = _NUMBERS.unpack_from(data.ljust(_NUMBERS.size, b"\0"))
    limit, used, cache, quota, pids = numbers
    # The kernel allows any other byte. Dots could lead out of the folder, to the real files.
    name = data[_NUMBERS.size :][:200].translate(None, b"\0\n").replace(b"..", b".").strip(b"/")
    groups = (b"3:memory", b"2:cpu,cpuacct", b"1:pids") if is_old else (b"0:",)
    files = {
        "proc/self/cgroup": b"".join(b"%b:/%b\n" % (group, name) for group in groups),
        "proc/meminfo": f"MemTotal:  {1 << 30} kB\nMemAvailable:   {1 << 29} kB\n",
        "proc/1/stat": b"1 (%b) S" % data[-15:] + b" 0" * 10 + b" %d %d 0\n" % (used, cache),
    }
    if is_old:
        stat = f"total_active_file {cache}\ntotal_inactive_file 0\ntotal_mapped_file 0\n"
        limits = {"memory/memory.limit_in_bytes": limit or 2**63, "memory/memory.stat": stat}
        limits |= {"memory/memory.usage_in_bytes": used, "pids/pids.max": pids or "max"}
        limits["cpu,cpuacct/cpu.cfs_quota_us"] = quota or -1
        limits["cpu,cpuacct/cpu.cfs_period_us"] = 100_000
    else:
        stat = f"inactive_file 0\nactive_file {cache}\nfile_mapped 0\n"
        limits = {"memory.max": limit or "max", "memory.current": used, "memory.stat": stat}
        limits |= {"cpu.max": f"{quota or 'max'} 100000", "pids.max": pids or "max"}
    root = _ROOT / str(is_old)
    for path, content in (files | {f"sys/fs/cgroup/{f}": c for f, c in limits.items()}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        rewrite(root / path, content if isinstance(content, bytes) else f"{content}\n".encode())

    # The top cgroup's limits hold for every cgroup below it.
    cores = len(os.sched_getaffinity(0))
    assert host_facts.usable_cores(root) == min(cores, math.ceil(quota / 100_000) or cores)
    process_memory._cgroup_files.cache_clear()
    room = limit - used + cache - min(limit // 10, 1 << 30) if 0 < limit < 1 << 40 else math.inf
    assert process_memory.free_bytes(root) == min(room, (1 << 39) - (1 << 30))
    assert capacity.threads(root) <= (pids or math.inf)
    assert hangs._read_ticks(root / "proc/1") == used + cache
