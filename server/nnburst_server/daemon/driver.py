"""The daemon's state, and its housekeeping."""

import threading

from nnburst_shared import ownership
from nnburst_shared.errors import InvalidArgumentError

from ..backends import DeviceInfo
from .lifelines import Lifelines
from .models import Models
from .sessions import Sessions
from .workers import Workers


class Driver:
    def __init__(self, feature_level: int, hang_timeout: float) -> None:
        self.feature_level = feature_level
        self.hang_timeout = hang_timeout
        self.stop_requested = threading.Event()
        self._changed = threading.Condition()
        self._claim = ownership.claim()
        self.sessions = Sessions()
        self.lifelines = Lifelines(f"{self._claim.path}-lifeline", self.sessions)
        self.workers = Workers(self._claim.path, self._on_worker_exit)
        self.models = Models(self.workers, self._changed)

    @property
    def devices(self) -> tuple[DeviceInfo, ...]:
        """As the first worker found them, since only workers import engines."""
        return self.workers.first_started.result().devices

    def device(self, name: str) -> DeviceInfo:
        for device in self.devices:
            if device.name == name:
                return device
        names = ", ".join(repr(device.name) for device in self.devices)
        raise InvalidArgumentError(f"the driver has no device {name!r}; it has {names}")

    def tick(self, elapsed: float) -> None:
        self.workers.tick(elapsed, self.hang_timeout)
        self.sessions.expire()
        self.models.tick()
        self.models.retry_mended_files()
        ownership.sweep()

    def close(self) -> None:
        self.workers.kill_all()
        self.workers.join()
        self._claim.release()
        ownership.sweep()  # Now this process's own entries too.

    def _on_worker_exit(self) -> None:
        with self._changed:
            self._changed.notify_all()
