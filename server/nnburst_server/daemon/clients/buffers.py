"""Driver buffers: on the GPU if all their models share its worker, and otherwise in /dev/shm."""

import itertools
from collections.abc import Sequence

from nnburst_shared.contract import limits, wire
from nnburst_shared.contract.errors import DeviceUnavailableError, InvalidArgumentError, past_limit
from nnburst_shared.contract.types import Pool, Shape, TensorSpec
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.gpu_sharing import ALIGNMENT, GpuPlace
from nnburst_shared.system.segments import Segment

from ... import control
from ...tensors import TensorInfo
from . import buffer_rules
from .prepared_model import PreparedModelHandle

_tokens = itertools.count()


class BufferHandle:
    """A driver buffer. It keeps the models of its roles loaded."""

    def __init__(self, request: pb.AllocateRequest, models: Sequence[PreparedModelHandle]) -> None:
        self._roles: dict[control.BufferRole, TensorSpec] = {}
        self._models: list[PreparedModelHandle] = []
        for kind, roles in ("input", request.input_roles), ("output", request.output_roles):
            for role in roles:
                self._add_role(kind, role, models)
        self.spec = buffer_rules.combine([*self._roles.values()], wire.decode_shape(request))
        self.token = next(_tokens) % (2**31 - 1) + 1
        self.is_on_device = False
        self._gpu_place = _gpu_place(request.gpu_memory) if request.HasField("gpu_memory") else None
        self._segment: Segment | None = None
        self._workers = list(dict.fromkeys(model.worker for model in self._models))
        self._retained: list[PreparedModelHandle] = []

    def allocate(self, client: int, timeout: float) -> None:
        for model in self._models:
            model.retain()
            self._retained.append(model)
        info = TensorInfo(self.spec.dtype, self.spec.shape or ())
        if info.nbytes > limits.MEMORY_BYTES_PER_CLIENT:
            raise past_limit("bytes in a buffer", info.nbytes, limits.MEMORY_BYTES_PER_CLIENT)
        deadline = deadline_after(timeout)
        numbers = tuple({model.replica.number for model in self._models})
        roles, place = frozenset(self._roles), self._gpu_place
        command = control.AddBuffer(self.token, client, info, roles, numbers, None, place)
        self.is_on_device = len(self._workers) == 1 and self._workers[0].call(command, deadline)
        if place and not self.is_on_device:
            raise DeviceUnavailableError(
                "only .pt2 models on one GPU can use a client's GPU memory"
            )
        if not self.is_on_device:
            self._segment = segment = Segment.create(info.nbytes + 1)
            for worker in self._workers:
                worker.call(command.in_pool(Pool(segment.name, segment.size)), deadline)

    def copy(self, pool: Pool, inward: bool, dimensions: Shape | None, timeout: float) -> None:
        worker = next(
            (worker for worker in self._workers if not worker.exit_reason), self._workers[0]
        )
        command = control.CopyBuffer(self.token, pool, inward, dimensions)
        worker.call(command, deadline_after(timeout))

    def close(self) -> None:
        for worker in self._workers:
            worker.post(control.RemoveBuffer(self.token))
        if self._segment:
            self._segment.unlink()
        for model in self._retained:
            model.close()

    def _add_role(
        self, kind: str, role: pb.BufferRole, models: Sequence[PreparedModelHandle]
    ) -> None:
        label = f"{kind} {role.io_index} of model {role.model_index}"
        if not 0 <= role.model_index < len(models):
            raise InvalidArgumentError(f"a role is {label}, and there are {len(models)} models")
        model = models[role.model_index]
        inputs, outputs, *_ = model.replica.interface
        specs = inputs if kind == "input" else outputs
        if not 0 <= role.io_index < len(specs):
            raise InvalidArgumentError(f"a role is {label}, which has {len(specs)} {kind}s")
        if not 0 < role.probability <= 1:
            raise InvalidArgumentError(f"{label} has the probability {role.probability}")
        if (key := control.BufferRole(model.number, kind, role.io_index)) in self._roles:
            raise InvalidArgumentError(f"{label} is given twice")
        self._roles[key] = specs[role.io_index]
        self._models.append(model)


def _gpu_place(memory: pb.GpuMemory) -> GpuPlace:
    if (len(memory.handle), len(memory.uuid), memory.offset % ALIGNMENT) != (64, 16, 0):
        raise InvalidArgumentError(
            "GPU memory has a handle of 64 bytes, a UUID of 16, and an offset that is a multiple "
            f"of {ALIGNMENT}"
        )
    return GpuPlace(memory.handle, memory.uuid, memory.offset)
