"""A worker's driver buffers, and their rules in a request."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnburst_shared.contract import shapes
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Argument, Array, Invocation, Pool
from nnburst_shared.system.segments import Segment

from ... import control
from ...tensors import SharedMemoryFactory, TensorHandle
from ..handling.driver_buffer import DriverBuffer
from ..handling.handler import Handler
from .mappings import ClientMappings


class Buffers:
    def __init__(self) -> None:
        self._by_token: dict[int, tuple[DriverBuffer, ClientMappings]] = {}

    def add(
        self, command: control.AddBuffer, models: Sequence[Handler[Any]], mappings: ClientMappings
    ) -> bool:
        """Without a pool, it succeeds only if every model can keep the buffer on its device."""
        info = command.info
        if command.pool:
            # Its last byte says, to every worker that has it, whether it is initialised.
            memory = mappings.attach(command.pool).buf
            handle, state = TensorHandle(SharedMemoryFactory(), info), memory[-1:]
            handle.import_memory(np.ndarray(info.shape, info.dtype, memory))
        else:
            place = command.gpu_place
            probes = [model.create_buffer(info._replace(shape=(1,)), place) for model in models]
            kinds = {probe and probe.factory.id for probe in probes}
            if len(kinds) > 1 or not (made := models[0].create_buffer(info, place)):
                return False
            handle, state = made, memoryview(bytearray([bool(place)]))
        self._by_token[command.token] = DriverBuffer(command, handle, state), mappings
        return True

    def remove(self, token: int) -> None:
        self._by_token.pop(token, None)

    def copy(self, command: control.CopyBuffer) -> None:
        buffer = self._get(command.token)
        if command.inward:
            buffer.mark(False)
        else:
            buffer.check_initialised()
        dtype, shape = info = buffer.handle.info
        if command.pool.size != info.nbytes:
            raise InvalidArgumentError(
                f"the buffer has {info.nbytes} bytes, and the memory {command.pool.size}"
            )
        if command.dimensions not in (None, shape):
            raise InvalidArgumentError(f"the buffer has shape {shape}, not {command.dimensions}")
        array: Array = np.ndarray(shape, dtype, Segment.attach(command.pool).buf)
        if command.inward:
            buffer.write(array)
        else:
            array[...] = buffer.handle.fetch()

    def resolve(
        self, invocation: Invocation, owner: int
    ) -> tuple[Invocation, dict[int, DriverBuffer]]:
        """Rewrites each use of a buffer as the whole of a pool, so that the usual rules apply."""
        used = {
            at: self._get(pool.buffer) for at, pool in enumerate(invocation.pools) if pool.buffer
        }

        def rewrite(role: str, position: int, argument: Argument | None) -> Argument | None:
            if not argument or not (buffer := used.get(argument.pool_index)):
                return argument
            info, label = buffer.handle.info, f"{role} {position} is driver buffer {buffer.token}"
            if control.BufferRole(owner, role, position) not in buffer.roles:
                raise InvalidArgumentError(f"{label}, which was not allocated for that role")
            if argument.offset or argument.length or argument.padding:
                raise InvalidArgumentError(f"{label}, so its offset, length and padding must be 0")
            if argument.dimensions is not None and not shapes.agree(
                argument.dimensions, info.shape
            ):
                raise InvalidArgumentError(
                    f"{label} of shape {info.shape}, not {argument.dimensions}"
                )
            return argument._replace(length=info.nbytes, dimensions=info.shape)

        pools = list(invocation.pools)
        for at, buffer in used.items():
            pools[at] = Pool(
                f"driver buffer {buffer.token}", buffer.handle.info.nbytes, buffer.token
            )
        rewritten = invocation._replace(
            inputs=tuple(rewrite("input", *entry) for entry in enumerate(invocation.inputs)),
            outputs=tuple(rewrite("output", *entry) for entry in enumerate(invocation.outputs)),
            pools=tuple(pools),
        )
        return rewritten, used

    def _get(self, token: int) -> DriverBuffer:
        if not (entry := self._by_token.get(token)):
            raise InvalidArgumentError(f"this model has no driver buffer with the token {token}")
        return entry[0]
