"""The first line of a recipe: where the caller finds its code and files, and its settings."""

import json
import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple, Self

from ..contract.errors import InvalidArgumentError

PYTHON = "{}.{}".format(*sys.version_info)
_MODULE_SUFFIXES = ".py", ".pyc", ".so"


class Surroundings(NamedTuple):
    directory: str
    path: list[str]
    modules: dict[str, str]
    """The files of the caller's own modules. Its path may no longer lead to them."""
    batched: Sequence[str] = ()
    max_batch: int = 1
    replicas: int = 1
    concurrency: int = 1
    stateful: bool | None = None
    python: str = PYTHON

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
                for child in os.listdir(folder):
                    if (name := child.partition(".")[0]) not in names or name in found:
                        continue
                    if child.endswith(_MODULE_SUFFIXES):
                        found[name] = os.path.join(folder, child)
                    elif os.path.isfile(first := os.path.join(folder, child, "__init__.py")):
                        found[name] = first
        return found
