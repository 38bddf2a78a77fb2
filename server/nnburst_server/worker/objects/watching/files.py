"""Sees which files Python code reads while the object is built, and which it ever writes."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from types import CodeType
from typing import Any

from nnburst_shared.objects.reads import FileRead, FileWritten, Record
from nnburst_shared.system.ownership import SHM_DIRECTORY
from nnburst_shared.system.paths import is_installed

from .directory import DirectoryWatch
from .native_reads import NativeReads, held_files, plain_texts_in
from .readers import find_reader, is_own

_WRITING = os.O_WRONLY | os.O_RDWR
_NOT_DATA = "/proc/", "/sys/", "/usr/lib/", f"{SHM_DIRECTORY}/nnburst-"


class _WatchedStat:
    """`os.stat` has no audit event. A function in its place would be bound by a class."""

    def __init__(self, on_look: Callable[[Any], None]) -> None:
        self._on_look, self._plain = on_look, os.stat
        functools.update_wrapper(self, os.stat)

    def __call__(self, path: Any, **keywords: Any) -> os.stat_result:
        if os.stat is self and keywords.get("dir_fd") is None:
            self._on_look(path)
        return self._plain(path, **keywords)


class FileWatch:
    def __init__(self, tell: Callable[[Record], None]) -> None:
        self._native = NativeReads()
        self._directory = DirectoryWatch()
        self._tell = tell
        self._noted: dict[str, FileRead] = {}
        self._written: set[str] = set()
        self._logs: set[str] = set()
        """Files that the object adds to. They do not count even if it reads them afterwards."""
        self._busy = threading.local()
        self._is_building = False
        self._on_events: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.rename": self._on_rename,
            "os.remove": lambda path, _: self._forget(path),
            "sqlite3.connect": lambda path: self._forget(path, is_log=True),
        }

    @contextmanager
    def building(self) -> Iterator[None]:
        on_events, handle, plain_stat = self._on_events, self._handle, os.stat
        on_reads: dict[str, Callable[..., None]]
        on_reads = dict.fromkeys(("os.listdir", "os.scandir"), self._on_listing)
        on_reads["exec"] = self._on_exec
        on_reads |= dict.fromkeys(("os.mkdir", "os.chdir"), lambda path, *_: self._see_path(path))
        on_reads |= dict.fromkeys(
            ("subprocess.Popen", "os.system", "os.fork"), self._directory.see_program
        )
        on_events |= on_reads
        plain_getcwd = os.getcwd

        def getcwd() -> str:
            if self._is_building:
                handle(self._directory.see_query)
            return plain_getcwd()

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in on_events:
                handle(on_events.get(event), *arguments)

        stat = _WatchedStat(functools.partial(handle, self._on_look))
        for able in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks:
            able.add(stat)
        sys.addaudithook(audit)
        os.stat, os.getcwd, self._is_building = stat, getcwd, True
        try:
            yield
        except BaseException:
            self._directory.see_texts(self._native.mentions)  # It may have missed any of them.
            self._tell(self._directory.finish())
            raise
        finally:
            os.stat, os.getcwd, self._is_building = plain_stat, plain_getcwd, False
            for event in on_reads:
                del on_events[event]
        self._settle()

    def mention(self, value: object) -> None:
        """It may hold the paths of files that native code will read."""
        self._handle(self._native.mention, value)

    def mention_arguments(self, arguments: object) -> None:
        self.mention(arguments)
        self._handle(self._directory.see_texts, plain_texts_in(arguments))

    def note_module(self, path: str) -> None:
        self._handle(self._note, path)

    def _handle(self, handler: Callable[..., None] | None, *arguments: Any) -> None:
        """The watch itself opens files. A bad path is for the function that got it to refuse."""
        if handler and not getattr(self._busy, "is_set", False):
            self._busy.is_set = True
            try:
                with suppress(OSError, TypeError, ValueError):
                    handler(*arguments)
            finally:
                self._busy.is_set = False

    def _see_path(self, given: Any) -> None:
        if self._is_building:
            self._directory.see_path(given)

    def _on_open(self, given: Any, _: object, flags: int) -> None:
        self._see_path(given)
        if flags & _WRITING:
            self._forget(given, is_log=bool(flags & os.O_APPEND))
        elif self._is_building and _is_data(path := _absolute(given)):
            reader = find_reader()
            # A library looks for many files in vain, such as caches that others fill later.
            is_used = os.path.isfile(path) or (reader.is_own and not os.path.exists(path))
            if is_used and not reader.is_bystander:
                self._note(path)

    def _on_rename(self, old: Any, new: Any, *_: object) -> None:
        self._forget(old)
        self._forget(new)

    def _on_exec(self, code: object) -> None:
        if isinstance(code, CodeType) and is_own(file := code.co_filename) and os.path.isfile(file):
            self._note(path := _absolute(file))
            self._native.see_module(path, code)

    def _on_listing(self, given: Any) -> None:
        self._see_path(given or ".")
        if _is_data(path := _absolute(given or ".")) and _is_for_own_code():
            self._note(path)

    def _on_look(self, given: Any) -> None:
        self._see_path(given)
        if not _is_data(path := _absolute(given)):
            return
        if os.path.isfile(path):
            self._native.see_file(path)
        elif not os.path.exists(path) and _is_for_own_code():
            self._note(path)

    def _note(self, path: str) -> None:
        if path not in self._logs and not ((known := self._noted.get(path)) and known.stamp):
            self._noted[path] = read = FileRead.of(path)
            if read != known:
                self._tell(read)

    def _forget(self, given: Any, is_log: bool = False) -> None:
        path = _absolute(given)
        if self._is_building:
            self._see_path(given)
            self._written.add(path)
            if is_log:
                self._logs.add(path)
        for changed in path, *map(str, PurePath(path).parents):
            if self._noted.pop(changed, None):
                self._tell(FileWritten(changed))

    def _settle(self) -> None:
        read_only, writable = held_files()
        native = self._native.finish() | read_only
        unseen = (path for path in native | writable if path not in self._noted)
        data = (
            path for path in unseen if os.path.isfile(path) and not path.endswith((".py", ".pyc"))
        )
        self._directory.see_native_files(data, self._native.mentions)
        self._tell(self._directory.finish())
        for path in native - self._written:
            if _is_data(path) and os.path.isfile(path) and not path.endswith(".py"):
                self._note(path)
        for path, read in self._noted.copy().items():
            # The building has made or removed it, or a database keeps it open.
            if bool(read.stamp) != os.path.exists(path) or os.path.realpath(path) in writable:
                del self._noted[path]
                self._tell(FileWritten(path))


def _absolute(given: Any) -> str:
    return os.path.abspath(os.fsdecode(given))


def _is_data(path: str) -> bool:
    """An installed package's first file stands for all of it."""
    return not (is_installed(path) or path.startswith(_NOT_DATA) or path.endswith(".pyc"))


def _is_for_own_code() -> bool:
    reader = find_reader()
    return reader.is_own and not (reader.is_bystander or reader.is_importing)
