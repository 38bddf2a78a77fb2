"""The driver's devices. Only workers import engines, so the daemon asks them."""

import re
import threading
from concurrent.futures import Future, wait
from dataclasses import replace

from nnburst_shared.contract.errors import InvalidArgumentError

from ...backends import DeviceInfo
from ...contexts import Capabilities
from .workers import Workers

_PROBE_SECONDS = 3.0


class Devices:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._probe: Future[dict[str, Capabilities]] | None = None

    @property
    def all(self) -> tuple[DeviceInfo, ...]:
        """The devices that backends offer. A device may still lack its runtime or hardware."""
        return self._workers.first_started.result().devices

    def named(self, name: str) -> DeviceInfo:
        for device in self.all:
            if device.name == name:
                return device
            if device.is_numbered and re.fullmatch(rf"{re.escape(device.name)}:[0-9]{{1,6}}", name):
                number = int(name.rpartition(":")[2])
                return replace(device, name=f"{device.name}:{number}") if number else device
        names = ", ".join(repr(device.name) for device in self.all)
        raise InvalidArgumentError(f"the driver has no device {name!r}; it has {names}")

    def usable(self) -> list[tuple[DeviceInfo, Capabilities]]:
        """The devices that work. The first call probes them, and all are listed until that ends."""
        with self._lock:
            if not self._probe:
                self._probe = probe = self._workers.probe()
                wait([probe], _PROBE_SECONDS)
        if not self._probe.done() or self._probe.exception():
            return [(device, {}) for device in self.all]
        found = self._probe.result()
        return [(device, found[device.name]) for device in self.all if device.name in found]
