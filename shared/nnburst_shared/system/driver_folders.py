"""The folders in which drivers keep models, and which of them may be removed.

A running driver locks its folders. One that a dead driver's names still need has a link to the
folder of those names.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from shutil import rmtree

from .ownership import SHM_DIRECTORY

PREFIX = "nnburst-version-"
LINK_TO_NAMES = ".nnburst-names"


def names_folder(socket_path: str) -> str:
    return f"{socket_path}.names"


def sweep(restored: str = "", also_in: Iterable[str] = ()) -> None:
    """Removes those that nothing needs. The names in `restored` need only locked ones."""
    parents = {SHM_DIRECTORY, *also_in}
    with suppress(OSError):
        parents.add(tempfile.gettempdir())
    for folder in (found for parent in parents for found in Path(parent).glob(f"{PREFIX}*")):
        with suppress(OSError), ExitStack() as cleanup:  # Its driver lives.
            cleanup.callback(os.close, descriptor := os.open(folder, os.O_DIRECTORY))
            is_needed = (link := folder / LINK_TO_NAMES).exists() and os.readlink(link) != restored
            # An empty one may be so new that its driver has yet to lock it.
            if (
                not is_needed
                and os.fstat(descriptor).st_uid == os.geteuid()
                and os.listdir(descriptor)
            ):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                rmtree(folder)
