"""The driver's log and each model's, in files of a bounded size."""

import logging
import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress

from nnburst_shared.contract.errors import Error
from nnburst_shared.system import log_files
from nnburst_shared.system.address import make_private_directory
from nnburst_shared.system.lockfile import remove

from ...control import LOG_FORMAT
from ..address_claim import AddressClaim
from .echo import Echo

DRIVERS_BYTES, MODELS_BYTES, MOST_MODELS = 512 << 10, 128 << 10, 24
"""Each log has two files of at most that size."""
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
_log = logging.getLogger(__name__)


class Logs(logging.Handler):
    """A record with the attribute `models` also goes to the logs of those names.

    A file is opened for each write, so one that a cleaner has deleted comes back.
    """

    def __init__(self, address: AddressClaim, is_on_demand: bool) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(LOG_FORMAT))
        self.path = log_files.drivers_log(address.path)
        self.echo = None if is_on_demand else Echo()
        """A driver that was started on demand has no other stderr than its log."""
        self._address = address
        self._guard = threading.RLock()
        self._has_failed = False

    def emit(self, record: logging.LogRecord) -> None:
        text = f"{self.format(record)}\n".encode(errors="backslashreplace")
        self.write(text, getattr(record, "models", ()))
        if self.echo:
            self.echo.write(text)
            self.echo.flush()

    def write(self, lines: bytes, models: Iterable[str]) -> None:
        """It never raises. What does not fit on the disk is lost."""
        try:
            with self._guard:
                self._make_folder()
                self._append(self.path, lines, DRIVERS_BYTES)
                for name in set(models):
                    path = log_files.models_log(self._address.path, name)
                    if self._append(path, lines, MODELS_BYTES):
                        self._forget_oldest_models()
        except (OSError, Error) as error:
            if not self._has_failed:
                self._has_failed = True
                _log.warning("`nnburst logs` will lack some lines: %s", error)

    def tend(self) -> None:
        """A chore. What the daemon's libraries write to stderr does not pass through `write`."""
        if not self.echo and self._address.is_held:
            self.write(b"", ())

    def _make_folder(self) -> None:
        if not self.echo:
            make_private_directory(os.path.dirname(self._address.path))
        make_private_directory(log_files.folder_of(self._address.path))

    def _append(self, path: str, lines: bytes, most: int) -> bool:
        """Returns whether the file is new."""
        lines, size = lines[-most:].partition(b"\n")[2] if len(lines) > most else lines, 0
        with suppress(FileNotFoundError):
            size = os.stat(path).st_size
        if is_full := size + len(lines) > most:
            os.replace(path, path + log_files.EARLIER)
        descriptor = os.open(path, _APPEND, 0o600)
        try:
            is_stderr = path == self.path and not self.echo
            if is_stderr and not os.path.sameopenfile(descriptor, sys.stderr.fileno()):
                os.dup2(descriptor, sys.stderr.fileno())
            os.write(descriptor, lines)
        finally:
            os.close(descriptor)
        return is_full or not size

    def _forget_oldest_models(self) -> None:
        paths = sorted(log_files.models_logs(self._address.path).values(), key=os.path.getmtime)
        for path in paths[:-MOST_MODELS]:
            remove(path)
            remove(path + log_files.EARLIER)
