"""ONNX models, on any provider of ONNX Runtime."""

import os
from collections.abc import Sequence

# The engine reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

from nnburst_shared.types import DeviceType, PrepareOptions

from ... import onnx_outline
from .. import Backend, DeviceInfo, Environment, ModelFile, Program
from .execution import OnnxProgram
from .session import create_session, read_interface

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
            provider.removesuffix("ExecutionProvider").lower(): provider
            for provider in ort.get_available_providers()
        }

    def devices(self) -> Sequence[DeviceInfo]:
        return [
            DeviceInfo(name, _TYPE_OF_DEVICE.get(name, DeviceType.OTHER))
            for name in self._providers
        ]

    def supports(self, head: bytes) -> bool:
        return True

    def prepare(
        self, file: ModelFile, device: str, options: PrepareOptions, environment: Environment
    ) -> Program:
        session = create_session(file, self._providers[device], options)
        outline = onnx_outline.read(file.path)
        return OnnxProgram(session, read_interface(session, outline, file), {device: outline.nodes})
