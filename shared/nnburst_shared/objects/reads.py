"""What a building has read. A later building gives the same object only if that is unchanged."""

import hashlib
import json
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

# Reading more would delay the building, and nobody touches so large a file without changing it.
_MOST_HASHED_BYTES = 16 << 20


class FileRead(NamedTuple):
    path: str
    stamp: str
    """It is "" for a file that was not there."""
    digest: str
    """Of the content, or of a folder's names. It is "" if there are none."""

    @classmethod
    def of(cls, path: str) -> Self:
        with suppress(OSError):
            found = os.stat(path)
            if stat.S_ISDIR(found.st_mode):
                names = (name for name in os.listdir(os.fsencode(path)) if _is_listed(name))
                content = b"/".join(sorted(names))
            elif stat.S_ISREG(found.st_mode) and found.st_size <= _MOST_HASHED_BYTES:
                with open(path, "rb") as file:
                    content = file.read()
            else:
                content = _stamp(found).encode()
            digest = hashlib.sha256(content).hexdigest()[:32] if content else ""
            return cls(path, _stamp(found), digest)
        return cls(path, "", "")

    def differs_from(self, path: str) -> bool:
        try:
            stamp = _stamp(os.stat(path))
        except OSError:
            stamp = ""
        return stamp != self.stamp and self.of(path).digest != self.digest


class FileWritten(NamedTuple):
    """The file is the object's own to change, as a checkpoint is."""

    path: str


class VariableRead(NamedTuple):
    name: str
    is_by_own_code: bool


class VariableDefault(NamedTuple):
    """The building gives the variable this value if it has none."""

    name: str
    value: str


class VariablesListed(NamedTuple):
    """The building has gone through the whole environment."""


class ModulesFound(NamedTuple):
    names: frozenset[str]
    """The top-level modules that the building asked for."""
    files: dict[str, str]
    on_path: frozenset[str]
    """A caller may have the others through an import hook, as an editable package does."""


class DirectoryUse(NamedTuple):
    matters: bool
    """Whether the building has asked for the working directory, or found anything there."""
    tried: frozenset[str]
    """The relative paths that it has looked for."""


Record = (
    FileRead
    | FileWritten
    | VariableRead
    | VariableDefault
    | VariablesListed
    | ModulesFound
    | DirectoryUse
)
_JOURNALED = FileRead, FileWritten, VariableRead


class Reads:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.files: dict[str, FileRead] = {}
        self.variables: dict[str, VariableRead] = {}
        self.defaults: dict[str, str] = {}
        self.has_listed_variables = False
        self.modules = ModulesFound(frozenset(), {}, frozenset())
        self.directory = DirectoryUse(False, frozenset())
        for record in records:
            self.add(record)

    @classmethod
    def from_journal(cls, journal: bytes) -> Self:
        """The last line may be unfinished."""
        lines = map(json.loads, journal.split(b"\n")[:-1])
        return cls(_JOURNALED[kind](*fields) for kind, *fields in lines)

    def add(self, record: Record) -> None:
        match record:
            case FileRead(path) if path not in self.files or not self.files[path].stamp:
                self.files[path] = record
            case FileWritten(path):
                self.files.pop(path, None)
            case VariableRead(name):
                self.variables[name] = record
            case VariableDefault(name, value):
                self.defaults.setdefault(name, value)
            case VariablesListed():
                self.has_listed_variables = True
            case ModulesFound():
                self.modules = record
            case DirectoryUse():
                self.directory = record

    def changed_file(self) -> str | None:
        return next((p for p, read in self.files.copy().items() if read.differs_from(p)), None)


def journal_line(record: Record) -> bytes:
    """For a client, which needs only some kinds."""
    is_a_librarys = isinstance(record, VariableRead) and not record.is_by_own_code
    if (kind := type(record)) not in _JOURNALED or is_a_librarys:
        return b""
    return json.dumps([_JOURNALED.index(kind), *record]).encode() + b"\n"


def describe_change(label: str, what: str) -> str:
    return (
        f"{label} cannot be built again as it was, since {what} has changed; "
        "share it again to get the new object"
    )


def _stamp(found: os.stat_result) -> str:
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def _is_listed(name: bytes) -> bool:
    return not name.startswith(b".") and name != b"__pycache__"
