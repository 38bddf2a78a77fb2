"""`nnburst logs`. It reads the files, so it needs no driver."""

import argparse
import os
import re
import sys
import time
from contextlib import suppress
from typing import BinaryIO

from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.contract.suggestions import suggestion
from nnburst_shared.system import log_files
from nnburst_shared.system.address import socket_path
from nnburst_shared.system.terminal import printable

_FOLLOW_SECONDS = 0.1
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a model, as `status` shows it")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until Ctrl-C")


def logs(arguments: argparse.Namespace) -> None:
    socket = socket_path(arguments.address)
    with os_errors(f"cannot read the logs of {socket!r}", InvalidArgumentError):
        log = _Log(_find(socket, arguments.name))
        lines = log.read()
    _show(lines)
    while arguments.follow:
        if not lines:
            time.sleep(_FOLLOW_SECONDS)
        _show(lines := log.read())


def _find(socket: str, name: str | None) -> str:
    if not os.path.lexists(log_files.folder_of(socket)):
        raise InvalidArgumentError(
            f"no driver has logged at {socket!r}; give the --address of one that has run"
        )
    known = log_files.models_logs(socket)
    if name is None:
        return log_files.drivers_log(socket)
    if (path := known.get(name) or log_files.models_log(socket, name)) in known.values():
        return path
    names = ", ".join(map(repr, sorted(known)))
    raise InvalidArgumentError(
        f"there is no log of {name!r}{suggestion(name, known)}; "
        + (f"there are logs of {names}" if known else "no model has logged anything")
    )


def _show(lines: list[bytes]) -> None:
    for line in lines:
        print(printable(_ESCAPES.sub("", line.decode(errors="replace")).expandtabs()))
    sys.stdout.flush()


class _Log:
    """It keeps the files open that it has read. So it knows them under any name."""

    def __init__(self, path: str) -> None:
        self._paths = path + log_files.EARLIER, path
        self._files: list[BinaryIO] = []

    def read(self) -> list[bytes]:
        """The lines that have come since the last time."""
        found: list[BinaryIO] = []
        # The newer one first, or a rotation in between would hide a file.
        for path in reversed(self._paths):
            with suppress(FileNotFoundError):
                file = open(path, "rb")  # noqa: SIM115
                if any(_is_same(file, known) for known in (*self._files, *found)):
                    file.close()
                else:
                    found.insert(0, file)
        lines = [line for file in self._files for line in _whole_lines(file)]
        if self._files and len(found) == len(self._paths):
            lines.append(b"nnburst: the log was renewed twice, so lines may be missing here")
        lines += (line for file in found for line in _whole_lines(file))
        self._files += found
        while len(self._files) > len(self._paths):
            self._files.pop(0).close()
        return lines


def _whole_lines(file: BinaryIO) -> list[bytes]:
    """The driver may be in the middle of the last one."""
    *lines, rest = file.read().split(b"\n")
    file.seek(-len(rest), os.SEEK_CUR)
    return lines


def _is_same(one: BinaryIO, other: BinaryIO) -> bool:
    return os.path.sameopenfile(one.fileno(), other.fileno())
