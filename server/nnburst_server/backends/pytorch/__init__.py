"""torch.export's .pt2 files. Every worker imports this file, so it imports no engine."""

import functools
import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from nnburst_shared.contract.types import DeviceType, PrepareOptions

from ...contexts import Capabilities
from ...contexts.cpu import CpuContext
from .. import Backend, DeviceInfo, Environment, ModelFile, Program, cuda_driver, import_extra


class PyTorchBackend(Backend):
    def devices(self) -> Sequence[DeviceInfo]:
        return [DeviceInfo("cpu", DeviceType.CPU), DeviceInfo("cuda", DeviceType.GPU, True)]

    def capabilities(self, device: str, cpu: CpuContext) -> Capabilities:
        return cpu.capabilities if device == "cpu" else cuda_driver.capabilities()

    def supports(self, head: bytes) -> bool:
        return head.startswith(b"PK\x03\x04")

    def prepare(
        self, file: ModelFile, device: str, options: PrepareOptions, environment: Environment
    ) -> Program:
        import_extra("torch", "torch", file.label)
        _import_loader()
        from .cpu import CpuProgram
        from .cuda import CudaProgram
        from .exported import load
        from .residence import Residence

        if device == "cpu":
            return CpuProgram(load(file, "cpu", options), options.threads)
        residence = Residence(device)
        with residence.at_work():
            function = load(file, residence.device, options)
        return CudaProgram(function, device, residence, environment.counters)

    def release_caches(self) -> None:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            from .recorder import release_memory

            release_memory()


@functools.cache
def _import_loader() -> None:
    """Keeps PyTorch's modules out of collections, which would stall all calls for 0.3 s each."""
    for module in "torch._dynamo", "torch._export.serde.serialize", "torch.export.pt2_archive":
        import_module(module)
    gc.collect()
    gc.freeze()
