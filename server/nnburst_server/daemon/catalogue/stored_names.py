"""Keeps what clients have published and updated, for the next daemon at this address.

A folder beside the socket has a file for each name, whose last whole line is its record. The
content stays where the daemon has it.
"""

import hashlib
import json
import logging
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nnburst_shared.contract.errors import Error
from nnburst_shared.system import driver_folders
from nnburst_shared.system.address import make_private_directory
from nnburst_shared.system.lockfile import remove

from ...backends import DeviceInfo
from ..address_claim import AddressClaim
from .scratch_files import ScratchFolder
from .stored_versions import FORMAT, read_version, write_version
from .versions import Version

_MOST_FILE_BYTES = 1 << 20
_log = logging.getLogger(__name__)


class StoredName(NamedTuple):
    version: Version
    is_published: bool


class _Kept(NamedTuple):
    stored: StoredName
    folder: ScratchFolder
    """It gives a name to each file that has none."""
    files: dict[str, str]


class StoredNames:
    def __init__(self, address: AddressClaim) -> None:
        self._address = address
        self._folder = driver_folders.names_folder(address.path)
        self._kept: dict[str, _Kept] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    def __contains__(self, name: str) -> bool:
        return name in self._kept

    def restore(
        self, find_device: Callable[[str], DeviceInfo], is_current: Callable[[Version], bool]
    ) -> list[StoredName]:
        """Those that are not current are dropped. One that cannot be read stays on disk."""
        is_whole, parents = True, set[str]()
        for path in sorted(Path(self._folder).glob("*.json")):
            name = path.name
            try:
                make_private_directory(self._folder)
                name = (record := json.loads(path.read_bytes().split(b"\n")[-2]))["name"]
                if record["format"] > FORMAT:
                    raise ValueError("a later release of nnburst has stored it")
                version = read_version(record, find_device(record["device"]))
                stored = StoredName(version, record["is_published"])
                parents.add(os.path.dirname(record["files_in"]))
            except Exception as error:  # No damage to one record may stop the daemon.
                _log.error("%r cannot be brought back; publish it again: %r", name, str(error))
                is_whole = False
                continue
            if is_current(version):
                self.remember(stored)
            else:
                _log.info("%r is as the driver's own settings say, since those have changed", name)
                self.forget(name)
        if is_whole:
            driver_folders.sweep(self._folder, parents)
        return [kept.stored for kept in self._kept.values()]

    def remember(self, stored: StoredName) -> None:
        name = stored.version.name
        with self._lock:
            try:
                if self._address.is_held and not self._is_closed:
                    self._kept[name] = self._write(stored, self._kept.get(name))
            except (Error, OSError) as error:
                _log.warning("%r will not outlive the daemon: %r", name, str(error))
                self.forget(name)  # An earlier version must not come back in its place.

    def forget(self, name: str) -> None:
        with self._lock, suppress(OSError):
            self._kept.pop(name, None)
            if self._address.is_held:
                remove(self._record_of(name))
                os.rmdir(self._folder)

    def repair(self) -> None:
        """Puts back what a cleaner of temporary files has deleted."""
        with self._lock:
            for name, kept in list(self._kept.items()):
                is_there = os.path.exists(self._record_of(name)) and os.path.isdir(kept.folder.path)
                if not is_there and self._address.is_held:
                    self.remember(self._kept.pop(name).stored)

    def close(self) -> None:
        """For a driver that is told to stop, which ends its names."""
        with self._lock:
            self._is_closed = True
            if self._address.is_held:
                shutil.rmtree(self._folder, ignore_errors=True)
            self._kept.clear()

    def _write(self, stored: StoredName, earlier: _Kept | None) -> _Kept:
        folder, known = (earlier.folder, earlier.files) if earlier else (ScratchFolder(), {})
        files: dict[str, str] = {}
        make_private_directory(self._folder)

        def keep(content: str | ScratchFolder) -> str:
            if isinstance(content, ScratchFolder):
                return content.keep_for(self._folder)
            # The earlier version is still open, so an equal path is the same file.
            files[content] = known.get(content) or folder.add(content)
            return files[content]

        own = {"is_published": stored.is_published, "files_in": keep(folder)}
        text = json.dumps(write_version(stored.version, keep) | own)
        _append(self._record_of(stored.version.name), f"{text}\n", may_append=bool(earlier))
        for surplus in known.keys() - files.keys():
            remove(known[surplus])
        return _Kept(stored, folder, files)

    def _record_of(self, name: str) -> str:
        return f"{self._folder}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.json"


def _append(path: str, line: str, may_append: bool) -> None:
    """Replacing a file on a disk can take longer than all the rest of an update."""
    if may_append and os.path.exists(path) and os.path.getsize(path) < _MOST_FILE_BYTES:
        with open(path, "a") as file:
            file.write(line)
    else:
        Path(part := f"{path}.part").write_text(line)
        os.rename(part, path)
