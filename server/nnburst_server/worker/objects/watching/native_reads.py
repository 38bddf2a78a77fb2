"""Finds the files that native code reads, which no hook in Python sees.

inotify tells which files are read in the folders that the building has in sight, but not by which
process. So a file counts only if the building has also mentioned it, or its folder.
"""

import ctypes
import gc
import os
import stat
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType

from nnburst_shared.system.paths import is_installed

from .readers import is_own

_IN_CLOSE_NOWRITE = 0x10
_EVENT = struct.Struct("iIII")
_MOST_VALUES = 10_000
_MOST_WATCHES, _MOST_FOLDERS_BELOW_ONE, _MOST_ENTRIES = 4096, 64, 1000
_SHORTEST_MENTION, _LONGEST_MENTION = 3, 4096
_libc = ctypes.CDLL(None)


class NativeReads:
    def __init__(self) -> None:
        self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: dict[int, set[str]] = {}
        self._folders: set[str] = set()
        self.mentions: set[str] = set()
        self._named_folders: set[str] = set()
        self._unwatched: set[str] = set()
        self._see_folder(os.getcwd())

    def mention(self, value: object) -> None:
        for text in set(_texts_in(value)) - self.mentions:
            if len(text) > _LONGEST_MENTION or "\0" in text or not text.strip("./"):
                continue
            self.mentions.add(text)
            with suppress(OSError, ValueError):
                if os.path.isfile(path := os.path.abspath(os.path.expanduser(text))):
                    self.see_file(path)
                elif os.path.isdir(path):
                    self._named_folders.add(os.path.join(path, ""))
                    self._see_folder(path)
                elif os.sep in text and (folder := os.path.dirname(path)) != os.sep:
                    self._see_folder(folder)

    def see_module(self, path: str, code: CodeType) -> None:
        self._see_folder(os.path.dirname(path))
        self.mention(code)

    def see_file(self, path: str) -> None:
        if not self._watch(path):
            self._unwatched.add(path)

    def finish(self) -> set[str]:
        found = self._unwatched
        pieces = {os.path.basename(text) for text in self.mentions}
        pieces = {piece for piece in pieces if len(piece) >= _SHORTEST_MENTION}
        for number, name in set(self._events()):
            for watched in self._watches.get(number, ()):
                path = os.path.join(watched, name) if name else watched
                is_named = not name or path.startswith(tuple(self._named_folders))
                if is_named or any(piece in name for piece in pieces):
                    found.add(path)
        if (descriptor := self._descriptor) >= 0:
            self._descriptor = -1
            threading.Thread(target=os.close, args=[descriptor], daemon=True).start()  # It is slow.
        return found

    def _see_folder(self, top: str) -> None:
        folders = [top]
        for folder in islice(folders, _MOST_FOLDERS_BELOW_ONE):
            if folder in self._folders or is_installed(folder + os.sep) or not self._watch(folder):
                continue
            self._folders.add(folder)
            with suppress(OSError), os.scandir(folder) as entries:
                below = (entry for entry in islice(entries, _MOST_ENTRIES) if entry.is_dir())
                folders += (entry.path for entry in below if not entry.name.startswith((".", "__")))

    def _watch(self, path: str) -> bool:
        if len(self._watches) >= _MOST_WATCHES:
            return False
        number = _libc.inotify_add_watch(self._descriptor, os.fsencode(path), _IN_CLOSE_NOWRITE)
        if number >= 0:
            self._watches.setdefault(number, set()).add(path)
        return bool(number >= 0)

    def _events(self) -> Iterator[tuple[int, str]]:
        with suppress(OSError):  # There are no more.
            while events := memoryview(os.read(self._descriptor, 1 << 16)):
                while events:
                    number, _, _, length = _EVENT.unpack_from(events)
                    name, events = events[_EVENT.size :][:length], events[_EVENT.size + length :]
                    yield number, os.fsdecode(bytes(name).rstrip(b"\0"))


def held_files() -> tuple[set[str], set[str]]:
    """The files that this process has open or mapped: those for reading only, and the others."""
    held: set[str] = set()
    writable: set[str] = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # The listing's own is closed by now.
            (writable if link.lstat().st_mode & stat.S_IWUSR else held).add(os.readlink(link))
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        _, access, *_, path = line.split(maxsplit=5)
        if path.startswith(os.sep) and ".so" not in PurePath(path).suffixes:
            (writable if access == "rw-s" else held).add(path)
    held.discard(os.readlink("/proc/self/exe"))
    return {path for path in held - writable if path.startswith(os.sep)}, writable


def plain_texts_in(root: object) -> Iterator[str]:
    return _texts_in(root, with_code=False)


def _texts_in(root: object, with_code: bool = True) -> Iterator[str]:
    """Those in data, and those that the user's own code holds or reads as globals."""
    values, seen = [root], set()
    for value in islice(values, _MOST_VALUES):
        if id(value) in seen or issubclass(kind := type(value), ModuleType):
            continue
        seen.add(id(value))
        if issubclass(kind, str | PurePath):
            yield str(value)
        elif not with_code and (callable(value) or type(value) is CodeType):
            continue
        elif type(value) is CodeType:
            values += value.co_consts
        elif type(value) is FunctionType:
            if is_own((code := value.__code__).co_filename):
                values += code, value.__defaults__, value.__kwdefaults__, value.__closure__
                values += map(value.__globals__.get, code.co_names)
        elif not (issubclass(kind, type) and _is_of_a_library(value)):
            values += gc.get_referents(value)[:_MOST_ENTRIES]


def _is_of_a_library(kind: object) -> bool:
    name = getattr(kind, "__module__", "")
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "builtins" or (isinstance(file, str) and is_installed(file))
