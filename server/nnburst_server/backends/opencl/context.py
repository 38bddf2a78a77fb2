"""An OpenCL device's context."""

import threading
import warnings
from importlib.resources import files
from typing import cast

import numpy as np
import pyopencl as cl

from nnburst_shared.contract.errors import DeviceUnavailableError

from ...contexts import Capabilities, Context, Operator, Queue
from ...contexts.activations import Activation, Function
from ...tensors import FactoryRegistry, TensorHandle
from .launch import LARGEST_GROUPS, Kernel, KernelName, Launch, activation_arguments
from .tensors import OpenClFactory, OpenClImportFactory

_HOW_TO_INSTALL = (
    "install your GPU's OpenCL runtime (Debian: intel-opencl-icd, mesa-opencl-icd or "
    "nvidia-opencl-icd), or pocl-opencl-icd to run on the CPU; if one is installed, point the "
    "driver's OCL_ICD_VENDORS at a folder with its .icd file"
)


class OpenClQueue(Queue):
    """A device's only queue. Kernels and transfers share it, so all work runs in order."""

    def __init__(self, commands: cl.CommandQueue, factory: OpenClFactory) -> None:
        self.commands = commands
        self._factory = factory

    def finish(self) -> None:
        self._factory.finish()


class OpenClContext(Context):
    """Devices are numbered from 0, GPUs first."""

    activation_dtypes = (np.float32,)
    factory: OpenClFactory

    def __init__(self, number: int = 0) -> None:
        super().__init__()
        self.device = device = _find_device(number)
        self.shares_host_memory = bool(device.host_unified_memory)
        self.compute_units: int = device.max_compute_units
        self._commands = cl.CommandQueue(cl.Context([device]))
        self.factory = OpenClFactory(self._commands)
        self._programs: dict[KernelName, tuple[cl.Program, int]] = {}
        self._build_lock = threading.Lock()

    @property
    def capabilities(self) -> Capabilities:
        device = self.device
        return {
            "hardware": device.name.strip(),
            "platform": device.platform.name,
            "is_gpu": bool(device.type & cl.device_type.GPU),
            "compute_units": self.compute_units,
            "memory_bytes": device.global_mem_size,
            "shares_host_memory": self.shares_host_memory,
        }

    def register_factories(self, registry: FactoryRegistry) -> None:
        registry.register(self.factory)
        if self.shares_host_memory:
            registry.register(OpenClImportFactory(self._commands))
            registry.pair(self.factory.id, OpenClImportFactory.id)

    def kernel(self, name: KernelName) -> Kernel:
        """A new kernel object, with arguments of its own. Its program is built once."""
        with self._build_lock:
            if name not in self._programs:
                self._programs[name] = self._build_to_fit(name)
        program, group_size = self._programs[name]
        return Kernel(cl.Kernel(program, name.function), group_size)

    def _build_to_fit(self, name: KernelName) -> tuple[cl.Program, int]:
        """Builds with the largest group, a power of two, that the device and the kernel allow."""
        device, info = self.device, cl.kernel_work_group_info.WORK_GROUP_SIZE
        most = min(
            LARGEST_GROUPS[name.file], device.max_work_group_size, device.max_work_item_sizes[0]
        )
        while True:
            program = self._build(name, size := 1 << most.bit_length() - 1)
            # It depends on the registers that the kernel takes, and so on the size.
            most = cast(int, cl.Kernel(program, name.function).get_work_group_info(info, device))
            if size <= most:
                return program, size

    def _build(self, name: KernelName, group_size: int) -> cl.Program:
        sources = files(__package__) / "kernels"
        source = "".join((sources / f"{part}.cl").read_text() for part in ("common", name.file))
        defines = [*name.defines, *((f.name, f.value) for f in Function)]
        defines.append(("GROUP_SIZE", group_size))
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(self._commands.context, source)
            program.build([f"-D{key}={value}" for key, value in defines])
        return program

    def _new_queue(self) -> OpenClQueue:
        return OpenClQueue(self._commands, self.factory)

    def _new_activation(self, activation: Activation) -> Operator:
        kernel = self.kernel(KernelName("elementwise", "apply_activation"))

        def run(queue: Queue, source: TensorHandle, destination: TensorHandle) -> None:
            assert isinstance(queue, OpenClQueue)
            if (count := source.info.size) and activation.function != Function.NONE:
                arguments = source, destination, count, *activation_arguments(activation)
                launch = Launch(kernel, (count,), arguments)
                launch.point_at_storage()
                launch.submit(queue.commands)

        return run


def _find_device(number: int) -> cl.Device:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    devices = [device for platform in platforms for device in platform.get_devices()]
    devices.sort(key=lambda device: not device.type & cl.device_type.GPU)
    if number >= len(devices):
        found = ", ".join(f"opencl:{n} is {d.name.strip()}" for n, d in enumerate(devices))
        lack = f"device {number} ({found})" if devices else "runtime with a device"
        raise DeviceUnavailableError(f"there is no OpenCL {lack}; {_HOW_TO_INSTALL}")
    return devices[number]
