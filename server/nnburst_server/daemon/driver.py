"""The daemon's state, and its housekeeping."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from nnburst_shared.contract import defaults
from nnburst_shared.system import driver_folders, ownership
from nnburst_shared.system.address import ADDRESS_LINK, PRIVATE_SOCKET

from .address_claim import AddressClaim
from .catalogue.models import Catalogue
from .catalogue.names import Names
from .catalogue.stored_names import StoredNames
from .clients.fences import Fences
from .clients.lifelines import Lifelines
from .clients.sessions import Sessions
from .supervision.devices import Devices
from .supervision.hangs import HangLimit
from .supervision.launcher import Launcher
from .supervision.logs import Logs
from .supervision.workers import Workers


class Driver:
    def __init__(
        self,
        address: AddressClaim,
        feature_level: int,
        hang_timeout: float | None,
        threads: int,
        launcher: Launcher,
        logs: Logs,
    ) -> None:
        self.address = address
        self.lowered_limits: dict[int, int] = {}
        self.feature_level = feature_level
        self.given_hang_timeout = hang_timeout
        self.logs = logs
        self.listen_address = self.http_address = self.metrics_address = ""
        self.stop_requested = threading.Event()
        self._changed = threading.Condition()
        self._claim = ownership.claim()
        self.private_socket = self._claim.path + PRIVATE_SOCKET
        os.symlink(address.path, self._claim.path + ADDRESS_LINK)  # For `status --all`.
        self.sessions = Sessions()
        self.fences = Fences()
        self.lifelines = Lifelines(f"{self._claim.path}-lifeline", self.sessions)
        self.workers = Workers(self._claim.path, threads, launcher, logs, self._on_worker_exit)
        self.devices = Devices(self.workers)
        self.models = Catalogue(self.workers, self._changed)
        self.names = Names(self.models, StoredNames(address))
        driver_folders.sweep()

    @property
    def hang_timeout(self) -> float:
        return self.given_hang_timeout or defaults.HANG_SECONDS

    @property
    def hang_limit(self) -> HangLimit:
        return HangLimit(self.hang_timeout, is_hard=self.given_hang_timeout is not None)

    def chores(self, interval: float) -> list[Callable[[], None]]:
        """What is to be done every `interval` seconds."""
        return [
            lambda: self.workers.tick(interval, self.hang_limit, self.models.has_unloaded()),
            self.sessions.expire,
            self.models.tick,
            self.models.budget.tick,
            self.models.gpu_budget.tick,
            self.names.retry_mended_files,
            self.names.stored.repair,
            self.logs.tend,
            ownership.sweep,
        ]

    def close(self) -> None:
        self.workers.kill_all()
        self.workers.join()
        self._claim.release()
        with suppress(OSError):  # Then the next daemon does it.
            ownership.sweep()  # Now this process's own entries too.

    def _on_worker_exit(self) -> None:
        with self._changed:
            self._changed.notify_all()
