"""How much this process may hold, and who is refused first as it fills up.

Newcomers are refused first, and then further bursts of the clients that are there. What is left
is for the driver's own work, such as starting a worker after a crash.
"""

import os
import resource
from contextlib import suppress
from pathlib import Path

from ..contract.errors import ResourceExhaustedError
from . import mapping
from .cgroups import cgroup_folders

FOR_NEWCOMERS = 0.75
FOR_CLIENTS = 0.875


def descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def threads(root: Path = Path("/")) -> int:
    """The least of `ulimit -u` and the limits of this process's cgroups. Workers share it."""
    found = [resource.getrlimit(resource.RLIMIT_NPROC)[0] % 2**64]  # RLIM_INFINITY is -1.
    for folder in cgroup_folders("pids", root):
        with suppress(OSError, ValueError):  # The file is missing, or says "max".
            found.append(int((folder / "pids.max").read_bytes()))
    return min(found)


def check_room(for_what: str, fraction: float) -> None:
    """Raises if `fraction` of the descriptors or of the memory maps is in use."""
    if _lowest_free_descriptor() >= fraction * descriptors():
        raise ResourceExhaustedError(
            f"the driver has too few of its {descriptors()} descriptors left for {for_what}; "
            "close unused clients, or start the driver with a higher `ulimit -Hn`"
        )
    if mapping.fraction_in_use() >= fraction:
        raise ResourceExhaustedError(
            f"the driver has too few memory maps left for {for_what}; close unused clients, "
            "or raise vm.max_map_count"
        )


def _lowest_free_descriptor() -> int:
    """All those below it are in use. Counting the rest would take a directory listing."""
    try:
        os.close(descriptor := os.eventfd(0))
    except OSError:
        return descriptors()
    return descriptor
