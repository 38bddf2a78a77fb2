"""What Linux says of the CPU, and of this process's share of it."""

import math
import os
from contextlib import suppress
from pathlib import Path

from nnburst_shared.system.cgroups import cgroup_folders

# By their names in /proc/cpuinfo.
_INSTRUCTION_SETS = {
    **{name: name for name in ("sse4_2", "avx", "avx2", "fma", "f16c", "avx_vnni", "amx_tile")},
    **{name: name for name in ("avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16")},
    **{name: name for name in ("neon", "sve", "sve2", "bf16", "i8mm")},
    "asimd": "neon",
    "asimdhp": "fp16",
    "asimddp": "dot",
    "svef32mm": "f32mm",
}


def instruction_sets(root: Path = Path("/")) -> frozenset[str]:
    for line in (root / "proc/cpuinfo").read_text().splitlines():
        key, _, flags = line.partition(":")
        if key.strip() in ("flags", "Features"):
            return frozenset(filter(None, map(_INSTRUCTION_SETS.get, flags.split())))
    return frozenset()


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in the affinity mask, or fewer if a cgroup's quota, rounded up, is less."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> list[float]:
    """In cores."""
    quotas = []
    for folder in cgroup_folders("cpu", root):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # The other version, or "max".
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    quotas.append(quota / period)
    return quotas
