"""ONNX models, on any provider of ONNX Runtime."""

import os
import random
from collections.abc import Sequence
from functools import partial
from typing import Any

# The engine reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

from nnburst_shared.contract.devices import device_name
from nnburst_shared.contract.errors import DeviceUnavailableError, InvalidArgumentError
from nnburst_shared.contract.types import DeviceType, Interface, PrepareOptions

from ... import onnx_outline
from ...system.memory_file import MemoryFile
from .. import Backend, DeviceInfo, Environment, ModelFile, Program, cuda_driver, engine_options
from ..capture_gate import gate
from ..rows import RowAxes, RowFindings
from .c_execution import COnnxProgram
from .compiler import AS_IT_IS, Compiler
from .denormals import DENORMALS_OPTION
from .execution import BaseOnnxProgram, OnnxProgram
from .interface import read_interface, with_facts
from .opening import open_sessions
from .session import CPU_PROVIDER, create_session
from .settings import SEED

_TYPE_OF_DEVICE = {
    "cpu": DeviceType.CPU,
    "dnnl": DeviceType.CPU,
    "xnnpack": DeviceType.CPU,
    "cuda": DeviceType.GPU,
    "migraphx": DeviceType.GPU,
    "rocm": DeviceType.GPU,
    "tensorrt": DeviceType.GPU,
    "webgpu": DeviceType.GPU,
}
_CUDA_DEVICES = "cuda", "tensorrt"
_NUMBERED_DEVICES = *_CUDA_DEVICES, "cann", "migraphx", "rocm"
"""Their providers take the option device_id."""


class OnnxRuntimeBackend(Backend):
    last_resort = True

    def __init__(self) -> None:
        self._providers = {
            device_name(provider): provider for provider in ort.get_available_providers()
        }

    def devices(self) -> Sequence[DeviceInfo]:
        return [
            DeviceInfo(
                name,
                _TYPE_OF_DEVICE.get(name, DeviceType.OTHER),
                is_numbered=name in _NUMBERED_DEVICES,
                runs_onnx=True,
            )
            for name in self._providers
        ]

    def supports(self, head: bytes) -> bool:
        return True

    def prepare(
        self, file: ModelFile, device: str, options: PrepareOptions, environment: Environment
    ) -> Program:
        provider, outline = self._providers[device.partition(":")[0]], onnx_outline.read(file.path)
        given = engine_options(options)
        compiler = Compiler(file, provider, options, environment.cpu)
        if outline.is_random or SEED in given:  # An earlier model's seed must not linger.
            ort.set_seed(given.get(SEED, random.getrandbits(31)))
        source, overrides = file, _device_options(device, given)
        if compiled := compiler.compiled_content():
            content = MemoryFile(compiled)
            source, overrides = ModelFile(content.path, file.label), overrides | AS_IT_IS
        program: BaseOnnxProgram
        is_cpu = provider == CPU_PROVIDER
        if is_cpu and (sessions := open_sessions(source, outline, options, overrides, environment)):
            interface = read_interface(sessions.current, outline, file)
            program = COnnxProgram(sessions, with_facts(interface, takes_run_options=True))
        else:
            with gate:
                session = create_session(source, provider, options, overrides)
            provider_options = session.get_provider_options()
            interface = with_facts(
                read_interface(session, outline, file),
                takes_run_options=True,
                providers={
                    name: provider_options.get(name, {}) for name in session.get_providers()
                },
                profiling_start_ns=session.get_profiling_start_time_ns(),
            )
            program = OnnxProgram(session, interface, given.get(DENORMALS_OPTION) in (1, "1"))
            if device.partition(":")[0] in _CUDA_DEVICES and options.max_batch == 1:
                program.state_device = "cuda", int(overrides["provider_options"]["device_id"])
        program.placement, program.compiler = {device: outline.nodes}, compiler.compile
        program.is_irreplaceable = bool(
            outline.is_seeded or SEED in given or given.get("enable_profiling")
        )
        program.row_follower = partial(follow_rows, file, program.interface)
        return program


def follow_rows(file: ModelFile, interface: Interface, axes: RowAxes) -> RowFindings:
    from . import rows  # Imports onnx, which is slow.

    return rows.follow_rows(file.path, interface, axes)


def _device_options(device: str, given: dict[str, Any]) -> dict[str, Any]:
    """The options that put a session on the device, such as "cuda:1"."""
    (kind, _, number), options = device.partition(":"), given.get("provider_options", {})
    if kind not in _NUMBERED_DEVICES:
        return {}
    if str(options.get("enable_cuda_graph", "0")).lower() in ("1", "true"):
        raise InvalidArgumentError(
            "enable_cuda_graph needs inputs that are bound on the GPU, and a request's are on the "
            "host; leave it out"
        )
    chosen = str(options.get("device_id", number or 0))
    if number not in ("", chosen) or not chosen.isdecimal():
        raise InvalidArgumentError(f"device_id {chosen!r} does not fit the device {device!r}")
    if kind in _CUDA_DEVICES and int(chosen) >= (count := cuda_driver.device_count()):
        raise DeviceUnavailableError(f"there are {count} CUDA devices, and so no {kind}:{chosen}")
    return {"provider_options": options | {"device_id": chosen}}
