"""Has a relative path in a call mean what it does to the caller, whose directory may be another."""

import ctypes
import os
import sys
import threading
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects import hosting

_CLONE_FS = 0x200
# Like a directory that has been deleted, it has no names and takes no files.
_NOWHERE = "/proc/self/fdinfo"
_PATH_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename"}

home = ""
"""Where the object was built. It is "" if the building has moved, and the object is to stay."""
has_others = False
"""Whether a caller has had another directory."""
_of_process = ""
_of_thread = threading.local()


def move_to(directory: str) -> None:
    try:
        os.chdir(directory)
    except OSError:
        os.chdir(_NOWHERE)


def enter(directory: str) -> None:
    """With several turns, only a thread can have a directory of its own, and a coroutine cannot."""
    global has_others, _of_process
    if not home:
        return
    if not (has_others or hosting.has_one_turn):
        sys.addaudithook(_refuse_wrong_directory)
    has_others = True
    if hosting.has_one_turn:
        if directory != (_of_process or home):
            move_to(_of_process := directory)
    elif directory != getattr(_of_thread, "directory", home):
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main and ctypes.CDLL(None).unshare(_CLONE_FS) == 0:
            move_to(directory)
            _of_thread.directory = directory


def _refuse_wrong_directory(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _PATH_EVENTS or not (callers := hosting.callers.get(None)):
        return
    is_elsewhere = callers.waiting and callers.directory != getattr(_of_thread, "directory", home)
    path = arguments[0] or "."
    if is_elsewhere and isinstance(path, str | bytes | os.PathLike) and not os.path.isabs(path):
        raise InvalidArgumentError(
            f"the object serves callers of several directories at once, so it cannot find "
            f"{os.fsdecode(path)!r} in yours; pass an absolute path"
        )
