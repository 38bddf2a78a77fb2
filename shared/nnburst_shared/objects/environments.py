"""Checks `python` and `requirements`, and tells a caller's own modules from its packages."""

import glob
import os
import re
from collections.abc import Collection
from importlib.util import find_spec

from ..contract import limits
from ..contract.errors import InvalidArgumentError, past_limit
from ..system.paths import is_installed, is_standard
from .surroundings import Surroundings

OWN_PACKAGES = "nnburst", "nnburst_server", "nnburst_shared"
LENT_CLOUDPICKLE = "nnburst_cloudpickle"
"""Its name in another environment, where `cloudpickle` is that environment's own."""
UV_CHOICES = tuple(
    f"UV_{name}"
    for name in (
        *("INDEX", "DEFAULT_INDEX", "INDEX_URL", "EXTRA_INDEX_URL", "INDEX_STRATEGY", "FIND_LINKS"),
        *("CONSTRAINT", "OVERRIDE", "EXCLUDE_NEWER", "PRERELEASE", "RESOLUTION", "TORCH_BACKEND"),
    )
)
"""The variables with which the same requirements give other packages."""

_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.-]*(\s*[\[(<>=!~@;].*)?", re.ASCII)
_FILE_SUFFIXES = ".txt", ".toml", ".whl", ".tar.gz"
_STANDARD_ARCHIVE = re.compile(r".*/python\d+t?\.zip")


def is_lent() -> bool:
    """Whether this process has nnburst from its caller, and so perhaps none of its dependencies."""
    return find_spec(LENT_CLOUDPICKLE) is not None


def find_interpreter(python: object, directory: str) -> str:
    """One spelling for each environment. A link to the program stays, since it makes a venv."""
    if (
        not isinstance(python, str | os.PathLike)
        or not (given := os.fsdecode(python))
        or re.search("[\0\ud800-\udc7f\udd00-\udfff]", given)  # No path can hold these.
    ):
        raise InvalidArgumentError(
            f"python is the path of a virtual environment or an interpreter, not {python!r:.200}"
        )
    path = os.path.join(directory, os.path.expanduser(given))
    if os.path.isdir(path):
        names = (os.path.join(path, "bin", name) for name in ("python", "python3"))
        if not (found := next(filter(os.path.exists, names), "")):
            raise InvalidArgumentError(
                f"python names the folder {path!r}, which has no bin/python; "
                "give a virtual environment or an interpreter"
            )
        path = found
    if not os.path.exists(path):
        raise InvalidArgumentError(
            f"python names {path!r}, which does not exist; "
            "give the path of a virtual environment or an interpreter"
        )
    if not os.access(path, os.X_OK):
        raise InvalidArgumentError(f"python names {path!r}, which is not executable")
    folder = os.path.realpath(os.path.dirname(path))
    is_usual = os.path.exists(usual := f"{folder}/python") and os.path.samefile(usual, path)
    return usual if is_usual else os.path.join(folder, os.path.basename(path))


def checked_requirements(given: object) -> list[str]:
    """In one order. uv judges all but how each one starts."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple | set | frozenset) or not all(
        isinstance(t, str) for t in texts
    ):
        raise InvalidArgumentError(
            f"requirements is a list such as ['transformers<5'], not {given!r:.200}"
        )
    if (size := sum(map(len, texts))) > limits.REQUIREMENT_CHARACTERS:
        raise past_limit("characters in requirements", size, limits.REQUIREMENT_CHARACTERS)
    requirements = sorted({text.strip() for text in texts})
    for text in requirements:
        found = _REQUIREMENT.fullmatch(text) if text.isprintable() else None
        if not found or (not found[1] and text.endswith(_FILE_SUFFIXES)):
            raise InvalidArgumentError(
                f"{text!r:.200} is no requirement; write one package in each, such as 'name>=2' "
                "or 'name @ file:///path', and give uv's options as its UV_ variables"
            )
    return requirements


def package_folders(path: Collection[str], directory: str = "") -> set[str]:
    """The entries of a module path that Python or an installer has filled."""
    return {
        folder
        for folder in path
        if is_installed(os.path.join(folder, ""))
        or _STANDARD_ARCHIVE.fullmatch(folder)
        or (folder != directory and glob.glob("*.dist-info", root_dir=folder))
    }


def without_packages(caller: Surroundings) -> Surroundings:
    """For a worker that has its own."""
    packages = package_folders(caller.path, caller.directory)
    starts = tuple(os.path.join(folder, "") for folder in packages)
    modules = {
        name: file
        for name, file in caller.modules.items()
        if not file.startswith(starts) and name.partition(".")[0] not in OWN_PACKAGES
    }
    standard_at = next((at for at, folder in enumerate(caller.path) if is_standard(folder)), 0)
    ahead = sum(folder not in packages for folder in caller.path[:standard_at])
    path = [folder for folder in caller.path if folder not in packages]
    return caller._replace(path=path, modules=modules, packages_at=ahead)
