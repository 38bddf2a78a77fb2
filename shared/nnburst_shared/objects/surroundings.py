"""The first line of a recipe: where the caller finds its code and files, and its settings."""

import functools
import json
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple, Self

from ..contract.errors import InvalidArgumentError
from ..system.paths import is_installed

PYTHON = "{}.{}".format(*sys.version_info)
_MODULE_SUFFIXES = ".py", ".pyc", ".so"


class Surroundings(NamedTuple):
    directory: str
    path: list[str]
    modules: dict[str, str]
    """The files of the caller's own modules. Its path may no longer lead to them."""
    batched: Sequence[str] = ()
    rows: Mapping[str, Sequence[str]] = {}
    """The arguments that have rows, for each batched method where that is not just the first."""
    pad: Mapping[str, float] = {}
    max_batch: int = 1
    replicas: int = 1
    concurrency: int = 1
    stateful: bool | None = None
    python: str = PYTHON
    interpreter: str = ""
    """The worker's, or with `requirements` what that is made from. "" is the caller's."""
    requirements: Sequence[str] | None = None
    packages_at: int = 0
    """Where in `path` the folders of another environment belong."""
    device: str = ""
    cuda_graphs: bool = False

    @property
    def has_own_packages(self) -> bool:
        return bool(self.interpreter) or self.requirements is not None

    @classmethod
    def read(cls, recipe: BinaryIO) -> Self:
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            found = cls(**json.loads(recipe.readline()))
            if all(type(p) is str for p in (found.directory, *found.path, *found.modules.values())):
                return found
        raise InvalidArgumentError("the object's recipe is damaged; share it again")

    def write(self, recipe: BinaryIO) -> None:
        recipe.write(json.dumps(self._asdict()).encode() + b"\n")

    def locate(self, names: Collection[str]) -> dict[str, str]:
        """The file from which the caller gets each of these top-level modules, if there is one."""
        found = {name: file for name, file in self.modules.items() if name in names}
        for folder in self.path:
            with suppress(OSError):
                if is_installed(os.path.join(folder, "")):
                    there = _installed_in(folder, os.stat(folder).st_mtime_ns)
                else:
                    there = _modules_in(folder, names)
                found = {name: file for name, file in there.items() if name in names} | found
        return found


def _modules_in(folder: str, names: Collection[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for child in os.listdir(folder):
        name, file = child.partition(".")[0], f"{folder.rstrip('/')}/{child}"
        if names is not None and name not in names:
            continue
        if child.endswith(_MODULE_SUFFIXES):
            found.setdefault(name, file)
        elif child == name and os.path.isfile(file := f"{file}/__init__.py"):
            found[name] = file
    return found


@functools.lru_cache(32)
def _installed_in(folder: str, _modified_ns: int) -> dict[str, str]:
    """Such a folder is large, and an installer changes its time with every package."""
    return _modules_in(folder, None)
