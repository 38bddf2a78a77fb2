"""Finds the installed backends, and the one for a model."""

import functools
import logging
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points

from nnburst_shared.contract.errors import DeviceUnavailableError, InvalidArgumentError
from nnburst_shared.contract.types import PrepareOptions
from nnburst_shared.graph import wire as graph_wire

from ...backends import Backend, DeviceInfo, Environment, ModelFile, Program
from ...contexts import Capabilities
from ...contexts.cpu import CpuContext

_GROUP = "nnburst.backends"
_HEAD_BYTES = 4096
_log = logging.getLogger(__name__)


@functools.cache
def _installed() -> tuple[EntryPoint, ...]:
    return tuple(entry_points(group=_GROUP))


def import_built_in_backends() -> None:
    """Not those of other packages, which might start threads. `Backends` reports any failure."""
    for entry in _installed():
        if entry.module.startswith("nnburst_server."):
            with suppress(Exception):
                entry.load()


class Backends:
    def __init__(self) -> None:
        self._backends: list[tuple[Backend, dict[str, DeviceInfo]]] = []
        for entry in _installed():
            try:
                backend: Backend = entry.load()()
                self._backends.append((backend, {info.name: info for info in backend.devices()}))
            except Exception:
                _log.exception("the backend %r is left out, since it failed to start", entry.name)
        self._backends.sort(key=lambda entry: entry[0].last_resort)

    def devices(self) -> tuple[DeviceInfo, ...]:
        merged: dict[str, DeviceInfo] = {}
        for _, devices in self._backends:
            for name, info in devices.items():
                known = merged.get(name, info)
                merged[name] = replace(
                    info,
                    is_numbered=known.is_numbered or info.is_numbered,
                    runs_onnx=known.runs_onnx or info.runs_onnx,
                    extensions=tuple(sorted({*known.extensions, *info.extensions})),
                )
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
        head = _head(file)
        if head.startswith(graph_wire.MARK) and (engine := self._onnx_backend(device)):
            from ...backends.hal_graph.program import GraphProgram  # Imports onnx, which is slow.

            def prepare_onnx(part: ModelFile, options: PrepareOptions) -> Program:
                return engine.prepare(part, device, options, environment)

            return GraphProgram(file, options, environment, prepare_onnx)
        for backend, devices in self._backends:
            if device.partition(":")[0] in devices and backend.supports(head):
                return backend.prepare(file, device, options, environment)
        raise InvalidArgumentError(
            f"{file.label} is in no format that runs on {device!r}; an ONNX model needs a build of "
            "onnxruntime that has this device's provider, such as onnxruntime-gpu for cuda"
        )

    def needed_levels(self, file: ModelFile, device: str, cpu: CpuContext) -> list[int]:
        """The feature level at which `device` runs each operation of a graph."""
        from nnburst_shared.graph.validation import NEVER

        from ...backends.hal_graph.program import needed_levels

        if not _head(file).startswith(graph_wire.MARK):
            raise InvalidArgumentError(f"{file.label} is no graph, so it has no HAL operations")
        levels = needed_levels(file)
        if not (engine := self._onnx_backend(device)):
            return [NEVER] * len(levels)
        engine.capabilities(device, cpu)  # Raises if its runtime is missing.
        return levels

    def _onnx_backend(self, device: str) -> Backend | None:
        for backend, devices in self._backends:
            if (info := devices.get(device.partition(":")[0])) and info.runs_onnx:
                return backend
        return None


def _head(file: ModelFile) -> bytes:
    with open(file.path, "rb") as content:
        return content.read(_HEAD_BYTES)
