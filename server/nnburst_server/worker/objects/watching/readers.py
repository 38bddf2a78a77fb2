"""Whose code is reading: the user's own, or a library's."""

import sys
from typing import NamedTuple

from nnburst_shared.system.paths import is_installed


class Reader(NamedTuple):
    is_own: bool
    through: set[str]
    """The modules of the standard library that lie between that code and the reading."""


def find_reader() -> Reader:
    frame, through = sys._getframe(), set()
    while frame.f_back:
        name = str(frame.f_globals.get("__name__"))
        if name.partition(".")[0] in sys.stdlib_module_names and not is_own(
            frame.f_code.co_filename
        ):
            through.add(name)
        elif not name.startswith(__name__.rpartition(".")[0]):
            break
        frame = frame.f_back
    return Reader(is_own(frame.f_code.co_filename), through)


def is_own(file: str) -> bool:
    return not (is_installed(file) or file.startswith("<frozen "))
