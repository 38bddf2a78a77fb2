"""Keeps a child that the object has forked from going on as a second worker."""

import os
import sys
import traceback
from contextlib import suppress

from nnburst_shared.system.ownership import SHM_DIRECTORY

_is_child = False
_withheld: list[int] = []


def _note_fork() -> None:
    global _is_child
    _is_child = True
    while _withheld:
        os.close(_withheld.pop())


def watch() -> None:
    os.register_at_fork(after_in_child=_note_fork)


def withhold_locks(status_page: str) -> None:
    """A child that kept the worker's locks on that page would make a dead replica look busy."""
    page = os.stat(f"{SHM_DIRECTORY}/{status_page}")
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The listing's own is closed by now.
            if os.path.samestat(os.fstat(descriptor), page):
                _withheld.append(descriptor)


def end_if_child(error: BaseException | None = None) -> None:
    """Called as the object's code returns or raises. The child ends as a program would."""
    if not _is_child:
        return
    code: object = 0
    if isinstance(error, SystemExit):
        code = error.code or 0
    elif error:
        code = "".join(traceback.format_exception(error))
    try:
        if not isinstance(code, int):
            print(code, file=sys.stderr)
        sys.stdout.flush()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else 1)
