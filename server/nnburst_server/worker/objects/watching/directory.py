"""Finds out whether the working directory matters to a building."""

import os
from collections.abc import Collection, Iterable
from typing import Any

from nnburst_shared.objects.reads import DirectoryUse
from nnburst_shared.system.paths import is_installed

from .readers import find_reader

_LONGEST_NAME = 255


class DirectoryWatch:
    def __init__(self) -> None:
        self._folder = os.path.join(os.getcwd(), "")
        self._tried: set[str] = set()
        self._matters = self._is_known_to_a_library = False

    def see_path(self, given: Any) -> None:
        """A library may have made a relative path absolute, if it has asked for the directory."""
        path = os.fsdecode(given)
        if self._is_known_to_a_library:
            path = path.removeprefix(self._folder)
        if not os.path.isabs(path) and not _is_for_modules():
            self._tried.add(path)
            self._matters |= os.path.lexists(path)

    def see_query(self) -> None:
        reader = find_reader()
        if not (_is_for_modules() or "multiprocessing.process" in reader.through):
            self._matters |= reader.is_own
            self._is_known_to_a_library |= not reader.is_being_imported

    def see_program(self, *_: object) -> None:
        self._matters |= find_reader().is_own

    def see_texts(self, texts: Iterable[str]) -> None:
        """Native code may try any of them as a path."""
        for text in texts:
            if 0 < len(text) <= _LONGEST_NAME and "\n" not in text and not os.path.isabs(text):
                self._tried.add(text)

    def see_native_files(self, paths: Iterable[str], mentions: Collection[str]) -> None:
        """Nothing tells how native code has named a file. One in a hidden folder is a cache's."""
        named = tuple(
            text for text in mentions if text.startswith(self._folder) and text != self._folder
        )
        outputs = {os.path.realpath(f"/proc/self/fd/{number}") for number in (1, 2)}
        for path in set(paths) - outputs:
            if path.startswith(self._folder) and not (path.startswith(named) or is_installed(path)):
                self._matters |= f"{os.sep}." not in path[len(self._folder) - 1 :]

    def finish(self) -> DirectoryUse:
        is_used = any(os.path.lexists(self._folder + path) for path in self._tried if path)
        return DirectoryUse(self._matters or is_used, frozenset(self._tried - {""}))


def _is_for_modules() -> bool:
    """Which modules a caller would find is compared apart from this."""
    reader = find_reader()
    return reader.is_importing or reader.is_bystander or "inspect" in reader.through
