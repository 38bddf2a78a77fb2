"""The daemon's public socket, and the lock that makes the address its own."""

import logging
import os
import stat
import threading
from contextlib import suppress

from nnburst_shared.contract.errors import Error, InvalidArgumentError, os_errors
from nnburst_shared.system import address
from nnburst_shared.system.lockfile import LockFile, remove
from nnburst_shared.system.ownership import SHM_DIRECTORY

_log = logging.getLogger(__name__)


class AddressInUseError(Error):
    pass


class AddressClaim:
    """`is_default` says that the folder is nnburst's own, which the daemon may create again."""

    def __init__(self, path: str, is_default: bool) -> None:
        self.path = path
        self._is_default = is_default
        self._guard = threading.Lock()
        with os_errors(f"cannot listen on {path!r}", InvalidArgumentError):
            if not _is_free_or_a_socket(path):
                raise InvalidArgumentError(f"{path!r} exists and is no socket; choose another path")
            try:
                self._lock = LockFile(f"{path}.lock")
            except BlockingIOError:
                raise AddressInUseError(
                    f"a driver already runs at {path!r}; stop it, or choose another --address"
                ) from None
            remove(path)  # Left by a driver that was killed.

    @property
    def is_held(self) -> bool:
        return self._lock.held and self._lock.is_in_place

    def restore(self, private_socket: str) -> None:
        """Puts back what a cleaner of temporary files has deleted, unless the address is taken.

        A running gRPC server cannot listen anew, so the socket comes back as a link.
        """
        with self._guard, suppress(OSError, Error):
            if not self._lock.held:
                return
            if not self._lock.is_in_place:
                if self._is_default:
                    address.make_private_directory(os.path.dirname(self.path))
                self._lock = LockFile(self._lock.path)
            if not os.path.lexists(self.path):
                os.symlink(private_socket, self.path)
                _log.info("%r was deleted, and is back", self.path)

    def remove_socket(self) -> None:
        if self.is_held:
            remove(self.path)

    def release(self) -> None:
        with self._guard:
            self.remove_socket()
            self._lock.release()


def _is_free_or_a_socket(path: str) -> bool:
    if os.path.islink(path):
        return os.readlink(path).startswith(f"{SHM_DIRECTORY}/nnburst-")
    return not os.path.exists(path) or stat.S_ISSOCK(os.stat(path).st_mode)
