"""Where a driver listens."""

import glob
import hashlib
import os
import stat
import sys
import tempfile
from contextlib import suppress
from urllib.parse import quote

from .. import __version__
from ..contract.errors import DeviceUnavailableError, InvalidArgumentError, os_errors
from .ownership import SHM_DIRECTORY

ADDRESS_VARIABLE = "NNBURST_ADDRESS"
PRIVATE_SOCKET, ADDRESS_LINK = "-grpc", "-address"
"""How the names of two of a driver's entries in /dev/shm end."""
_LONGEST_PATH = 107

Address = str | os.PathLike[str]


def chosen_path(address: Address | None) -> str | None:
    """The socket that the caller or the environment names, if either does."""
    text = os.environ.get(ADDRESS_VARIABLE) or None if address is None else os.fspath(address)
    if text is None:
        return None
    path = text.removeprefix("unix://").removeprefix("unix:")
    if not path or "\0" in path or (path == text and ":" in text.partition("/")[0]):
        raise InvalidArgumentError(f"the address {text!r} is no Unix socket; write unix:PATH")
    return _check_length(os.path.abspath(os.path.expanduser(path)))


def runtime_directory() -> str:
    """One that only this user can enter. It is made if it is missing."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    parent = runtime if os.access(runtime, os.W_OK) else tempfile.gettempdir()
    make_private_directory(directory := os.path.abspath(f"{parent}/nnburst-{os.geteuid()}"))
    return directory


def default_path() -> str:
    """This user's socket for this environment and release, in a directory of their own."""
    user, directory = os.geteuid(), runtime_directory()
    environment = os.fsencode(f"{os.path.realpath(sys.prefix)} {__version__}")
    path = f"{directory}/{hashlib.sha256(environment).hexdigest()[:8]}.sock"
    try:
        owner = os.lstat(path).st_uid
    except FileNotFoundError:
        owner = user
    if owner != user:
        raise _not_private(path, "a socket")
    return _check_length(path)


def make_private_directory(directory: str) -> None:
    with os_errors(f"cannot use {directory!r} for the driver's files", DeviceUnavailableError):
        with suppress(FileExistsError):
            os.mkdir(directory, 0o700)
        found = os.lstat(directory)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise _not_private(directory, "a directory of mode 0700")


def socket_path(address: Address | None) -> str:
    return chosen_path(address) or default_path()


def running_drivers() -> dict[str, str]:
    """This user's, of any environment, and perhaps some that have died.

    It maps each one's private socket to its address. An earlier release has no link to that.
    """
    found = {}
    for private in glob.glob(f"{SHM_DIRECTORY}/nnburst-*{PRIVATE_SOCKET}"):
        with suppress(OSError):
            if os.lstat(private).st_uid == os.geteuid():
                found[private] = private
                found[private] = os.readlink(private.removesuffix(PRIVATE_SOCKET) + ADDRESS_LINK)
    return found


def grpc_target(path: str) -> str:
    return f"unix:{quote(os.fsencode(path))}"


def _not_private(path: str, kind: str) -> DeviceUnavailableError:
    return DeviceUnavailableError(
        f"refusing {path!r}: it is not {kind} owned by this user; "
        f"remove it, or set XDG_RUNTIME_DIR or {ADDRESS_VARIABLE}"
    )


def _check_length(path: str) -> str:
    if len(os.fsencode(path)) > _LONGEST_PATH:
        raise InvalidArgumentError(
            f"the socket path {path!r} is longer than Linux's {_LONGEST_PATH} bytes; "
            "choose a shorter address"
        )
    return path
