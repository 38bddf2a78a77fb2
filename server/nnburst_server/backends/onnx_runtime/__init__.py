"""ONNX models, on any provider of ONNX Runtime."""

import os
from collections.abc import Sequence

# The engine reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

from nnburst_shared.contract.devices import device_name
from nnburst_shared.contract.types import DeviceType, PrepareOptions

from ... import onnx_outline
from ...memory_file import MemoryFile
from .. import Backend, DeviceInfo, Environment, ModelFile, Program
from .c_execution import COnnxProgram
from .compiler import AS_IT_IS, Compiler
from .execution import OnnxProgram
from .opening import open_sessions
from .session import CPU_PROVIDER, create_session, read_interface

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


class OnnxRuntimeBackend(Backend):
    last_resort = True

    def __init__(self) -> None:
        self._providers = {
            device_name(provider): provider for provider in ort.get_available_providers()
        }

    def devices(self) -> Sequence[DeviceInfo]:
        return [
            DeviceInfo(name, _TYPE_OF_DEVICE.get(name, DeviceType.OTHER), runs_onnx=True)
            for name in self._providers
        ]

    def supports(self, head: bytes) -> bool:
        return True

    def prepare(
        self, file: ModelFile, device: str, options: PrepareOptions, environment: Environment
    ) -> Program:
        provider, outline = self._providers[device], onnx_outline.read(file.path)
        compiler = Compiler(file, provider, options, environment.cpu)
        placement, source, overrides = {device: outline.nodes}, file, None
        if compiled := compiler.compiled_content():
            content = MemoryFile(compiled)
            source, overrides = ModelFile(content.path, file.label), AS_IT_IS
        is_cpu = provider == CPU_PROVIDER
        if is_cpu and (sessions := open_sessions(source, options, overrides, environment)):
            interface = read_interface(sessions.current, outline, file)
            return COnnxProgram(sessions, interface, placement, compiler.compile)
        session = create_session(source, provider, options, overrides)
        interface = read_interface(session, outline, file)
        return OnnxProgram(session, interface, placement, compiler.compile)
