"""Who owns what in /dev/shm.

A process names its entries `nnburst-<id>-...` and holds the lock file `nnburst-<id>` while it has
any. Entries whose lock can be taken have lost their owner. Unlike a process id, a lock means the
same in every container.
"""

import os
import re
from collections import defaultdict
from contextlib import suppress

from .lockfile import LockFile, remove
from .weak_bag import WeakBag

SHM_DIRECTORY = "/dev/shm"
_OWNED = re.compile(r"(nnburst-[0-9a-f]{16})(-.+)?")

_claims: WeakBag[LockFile] = WeakBag()


def claim() -> LockFile:
    """This process's lock. Keep it for as long as the entries named after its path."""
    for lock in _claims:
        if lock.held:
            return lock
    while True:
        with suppress(BlockingIOError):  # A sweep came between the file's creation and its lock.
            lock = LockFile(f"{SHM_DIRECTORY}/nnburst-{os.urandom(8).hex()}")
            _claims.add(lock)
            return lock


def sweep() -> None:
    """Removes what this user's dead processes left."""
    paths_of_owner = defaultdict(list)
    for entry in list(os.scandir(SHM_DIRECTORY)):
        if match := _OWNED.fullmatch(entry.name):
            paths_of_owner[match[1]].append(entry.path)
    for owner, paths in paths_of_owner.items():
        with suppress(OSError):  # The owner lives, or another sweep was quicker.
            if os.lstat(paths[0]).st_uid == os.geteuid():
                lock = LockFile(f"{SHM_DIRECTORY}/{owner}")
                for path in set(paths) - {lock.path}:
                    remove(path)
                lock.release()
