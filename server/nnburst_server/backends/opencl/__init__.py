"""ONNX models on any OpenCL device. Every worker imports this file, so it imports no engine."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nnburst_shared.contract.types import DeviceType, PrepareOptions

from ...contexts import Capabilities
from ...contexts.cpu import CpuContext
from .. import Backend, DeviceInfo, Environment, ModelFile, Program, import_extra

if TYPE_CHECKING:
    from .context import OpenClContext


class OpenClBackend(Backend):
    last_resort = True

    def __init__(self) -> None:
        self._contexts: dict[str, OpenClContext] = {}

    def devices(self) -> Sequence[DeviceInfo]:
        return [DeviceInfo("opencl", DeviceType.GPU, is_numbered=True, runs_onnx=True)]

    def capabilities(self, device: str, cpu: CpuContext) -> Capabilities:
        return self._context(device, cpu).capabilities

    def supports(self, head: bytes) -> bool:
        return True

    def prepare(
        self, file: ModelFile, device: str, options: PrepareOptions, environment: Environment
    ) -> Program:
        context = self._context(device, environment.cpu)
        from .accelerator import OpenClAccelerator
        from .placement.program import place

        return place(file, options, environment, OpenClAccelerator(device, context, environment))

    def _context(self, device: str, cpu: CpuContext) -> "OpenClContext":
        if device not in self._contexts:
            # PoCL runs on the CPU, and reads its share of it as it loads.
            for variable in "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT":
                os.environ.setdefault(variable, str(cpu.threads))
            import_extra("pyopencl", "opencl", f"the device {device!r}")
            from .context import OpenClContext

            self._contexts.setdefault(device, OpenClContext(int(device.partition(":")[2] or 0)))
        return self._contexts[device]
