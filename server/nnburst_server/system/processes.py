"""What Linux lets a process say about itself. This imports nothing slow."""

import ctypes
import fcntl
import mmap
import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

WANTED_ENVIRONMENT = "_NNBURST_ENVIRONMENT"
"""A variable that has a worker move to another Python. It holds `python` and `requirements`."""

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_ARGUMENTS_FIELD = 45  # Of /proc/self/stat, counted from the process's state.
_libc = ctypes.CDLL(None)


def die_with_parent(parent: int) -> None:
    """The kernel does the killing, so it also ends a process that is stopped or stuck."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def tie_group_to_pipe(group: int, pipe: tuple[int, int]) -> None:
    """Has the kernel kill a process group when the pipe closes, as it does when this process dies.

    Whichever end closes first signals the other's owner, so the group need hold neither.
    """
    for end in pipe:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def adopt_orphans() -> bool:
    """Makes this process the parent of any descendant that loses its own. False if it cannot."""
    return not _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def has_one_thread() -> bool:
    return len(os.listdir("/proc/self/task")) == 1


def read_of_threads(pid: int, name: str) -> Iterator[tuple[int, bytes]]:
    """Each thread's id, and its file of that name. One that ends meanwhile hides no other."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                yield int(thread), Path(f"/proc/{pid}/task/{thread}/{name}").read_bytes()


def resident_bytes(pid: int | str = "self") -> int:
    """It counts shared pages whole. 0 for a process that has gone."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return 0


def set_title(title: str) -> None:
    """Replaces the command line, so that `ps` can tell a forked process from its parent."""
    with suppress(OSError, ValueError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARGUMENTS_FIELD:][:2])
        if 0 < start < end:
            ctypes.memmove(
                start, title.encode()[: end - start - 1].ljust(end - start, b"\0"), end - start
            )
