"""Paths that mean the same in another process."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from ..contract import limits
from ..contract.errors import InvalidArgumentError, os_errors, past_limit

_OWN_PROCESS = "/proc/self", "/proc/thread-self"
_MOST_LINKS = 40
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_process_relative(path: str, links_left: int = _MOST_LINKS) -> bool:
    """Whether an absolute path leads through /proc/self, as /dev/fd/3 and /dev/stdin do."""
    for part in filter(os.path.islink, (path, *map(str, Path(path).parents))):
        folder = os.path.realpath(os.path.dirname(part))
        if os.path.join(folder, os.path.basename(part)) in _OWN_PROCESS:
            return True
        with suppress(OSError):
            target = os.path.join(folder, os.readlink(part))
            if links_left and is_process_relative(target, links_left - 1):
                return True
    return False


def portable_path(given: str | os.PathLike[str]) -> str:
    """An absolute path that does not depend on this process, if the file has one."""
    # It is not normalised: "link/../x" is not "x", and weights lie beside a link, not its target.
    path = os.fsdecode(given)
    path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    if not is_process_relative(path):
        return path
    in_real_folder = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    if not in_real_folder.startswith("/proc/") and not is_process_relative(in_real_folder):
        return in_real_folder
    with suppress(OSError):
        if os.path.isfile(real := os.path.realpath(path)) and os.path.samefile(real, path):
            return real
    return path


def is_installed(path: str) -> bool:
    """Whether a module's file is Python's own or an installed package's, and so seldom edited."""
    is_package = "/site-packages/" in path or "/dist-packages/" in path
    return is_package or path.startswith(_STANDARD_LIBRARY)


def search_path() -> list[str]:
    """`sys.path`, as it means the same in another directory."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def module_files() -> dict[str, str]:
    """The file of each imported module that has one."""
    # From their dictionaries, since a lazy module would import itself for an attribute.
    members = {name: getattr(module, "__dict__", {}) for name, module in sys.modules.copy().items()}
    files = {name: found.get("__file__") for name, found in members.items()}
    return {name: file for name, file in files.items() if isinstance(file, str)}


def is_standard(folder: str) -> bool:
    """Whether an entry of `sys.path` is part of the standard library."""
    return os.path.join(folder, "") == _STANDARD_LIBRARY or folder.endswith("/lib-dynload")


def portable_model(given: str | os.PathLike[str]) -> str | bytes:
    """A model's portable path, or else its content: a pipe or a deleted file has no such path."""
    path = portable_path(given)
    return read_model(path) if is_process_relative(path) else path


def read_model(path: str) -> bytes:
    limit = limits.MODEL_FILE_BYTES
    with os_errors(f"cannot read {path!r}", InvalidArgumentError), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        content = b"" if size > limit else file.read(size or limit + 1)  # A pipe has no size.
    if (size := max(size, len(content))) > limit:
        raise past_limit(f"bytes in {path!r}", size, limit)
    if not content:
        raise InvalidArgumentError(f"{path!r} is empty")
    return content
