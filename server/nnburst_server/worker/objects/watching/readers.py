"""Whose code is reading: the user's own, or a library's."""

import sys
from types import FrameType
from typing import NamedTuple

from nnburst_shared.system.paths import is_installed


class Reader(NamedTuple):
    frame: FrameType
    """The innermost that is neither the standard library's nor the watch's."""
    through: set[str]
    """The modules of the standard library that lie between that frame and the reading."""

    @property
    def package(self) -> str:
        return _package_of(self.frame)

    @property
    def is_own(self) -> bool:
        return is_own(self.frame.f_code.co_filename) and not self.package.startswith("nnburst")

    @property
    def is_bystander(self) -> bool:
        """Whether it reads source for a traceback, or searches the path for packages."""
        return bool(self.through & {"linecache", "zipimport", "importlib.metadata"})

    @property
    def is_importing(self) -> bool:
        return bool(self.through & {"importlib._bootstrap_external", "_frozen_importlib_external"})

    @property
    def is_being_imported(self) -> bool:
        """Whether it is a library that sets itself up."""
        frame: FrameType | None = self.frame
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return bool(frame and _package_of(frame) == self.package and not self.is_own)


def find_reader() -> Reader:
    frame, through = sys._getframe(), set()
    while frame.f_back:
        name = str(frame.f_globals.get("__name__"))
        if _package_of(frame) in sys.stdlib_module_names and not is_own(frame.f_code.co_filename):
            through.add(name)
        elif not name.startswith(__name__.rpartition(".")[0]):
            break
        frame = frame.f_back
    return Reader(frame, through)


def is_own(file: str) -> bool:
    return not (is_installed(file) or file.startswith("<frozen "))


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
