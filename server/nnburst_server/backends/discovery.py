"""Finds the installed backends, and the one for a model."""

import logging
from contextlib import suppress
from importlib.metadata import entry_points

from nnburst_shared.errors import DeviceUnavailableError, InvalidArgumentError
from nnburst_shared.types import PrepareOptions

from ..contexts import Capabilities
from ..contexts.cpu import CpuContext
from . import Backend, DeviceInfo, Environment, ModelFile, Program

_HEAD_BYTES = 4096
_log = logging.getLogger(__name__)


class Backends:
    def __init__(self) -> None:
        self._backends: list[tuple[Backend, dict[str, DeviceInfo]]] = []
        for entry in entry_points(group="nnburst.backends"):
            try:
                backend: Backend = entry.load()()
                self._backends.append((backend, {info.name: info for info in backend.devices()}))
            except Exception:
                _log.exception("the backend %r is left out, since it failed to start", entry.name)
        self._backends.sort(key=lambda entry: entry[0].last_resort)

    def devices(self) -> tuple[DeviceInfo, ...]:
        merged = {name: info for _, devices in self._backends for name, info in devices.items()}
        return tuple(merged.values())

    def probe(self, cpu: CpuContext) -> dict[str, Capabilities]:
        found: dict[str, Capabilities] = {}
        for backend, devices in self._backends:
            for name in devices:
                with suppress(DeviceUnavailableError):
                    found[name] = found.get(name, {}) | backend.capabilities(name, cpu)
        return found

    def release_caches(self) -> None:
        for backend, _ in self._backends:
            backend.release_caches()

    def prepare(
        self, file: ModelFile, device: str, options: PrepareOptions, environment: Environment
    ) -> Program:
        with open(file.path, "rb") as content:
            head = content.read(_HEAD_BYTES)
        for backend, devices in self._backends:
            if device.partition(":")[0] in devices and backend.supports(head):
                return backend.prepare(file, device, options, environment)
        raise InvalidArgumentError(f"{file.label} is in no format that runs on {device!r}")
