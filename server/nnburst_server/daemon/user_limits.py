"""Frees a driver that is started on demand from the limits of the client that started it.

The driver serves every later client too. So it takes the most generous limits that any of its
ancestors has, which are the ones that the user's session began with.
"""

import os
import resource
import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_RESOURCES = (
    resource.RLIMIT_AS,
    resource.RLIMIT_CPU,
    resource.RLIMIT_DATA,
    resource.RLIMIT_FSIZE,
    resource.RLIMIT_MEMLOCK,
    resource.RLIMIT_NOFILE,
    resource.RLIMIT_NPROC,
)


def adopt() -> dict[int, int]:
    """Returns the hard limits that stay too low, since only a privileged process can raise them."""
    cores, niceness = os.sched_getaffinity(0), os.getpriority(os.PRIO_PROCESS, 0)
    limits = {kind: [resource.getrlimit(kind)] for kind in _RESOURCES}
    for pid in _ancestors():
        with suppress(OSError):  # It has gone, or its limits are another user's.
            cores |= os.sched_getaffinity(pid)
            niceness = min(niceness, max(0, os.getpriority(os.PRIO_PROCESS, pid)))
            for kind, found in limits.items():
                found.append(resource.prlimit(pid, kind))
    os.sched_setaffinity(0, cores)
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, niceness)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    lowered = {}
    for kind, found in limits.items():
        soft, hard = (max(side, key=_amount) for side in zip(*found, strict=True))
        try:
            resource.setrlimit(kind, (soft, hard))
        except (OSError, ValueError):
            lowered[kind] = hard = found[0][1]
            resource.setrlimit(kind, (min(soft, hard, key=_amount), hard))
    return lowered


def _amount(limit: int) -> int:
    return limit % 2**64  # RLIM_INFINITY is -1.


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            yield pid
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
