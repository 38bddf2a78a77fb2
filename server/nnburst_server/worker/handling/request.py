"""A validated request: where its tensors lie, and what its client has been told of them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnburst_shared.channel import packed_shapes
from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import encode_strings
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import (
    UNKNOWN,
    Array,
    ExecutionResult,
    Invocation,
    OutputShape,
    Shape,
)
from nnburst_shared.contract.validation import CheckedArgument, CheckedRequest
from nnburst_shared.system.segments import Segment

from ...control.running_calls import pack_inputs
from ...statistics.counters import Counters
from ..loop.request import NativeRequest
from .driver_buffer import DriverBuffer

_OMITTED = OutputShape((), True, 0)


class RequestSource(NamedTuple):
    encoded: bytes
    """Empty for a request that is another one with other shapes."""
    invocation: Invocation
    checked: CheckedRequest
    pools: Sequence[Segment | DriverBuffer]


class Request:
    """Each handler has a subclass, which binds it to the model."""

    can_cancel = False
    in_place_result: ExecutionResult | None = None
    """The result of a run that writes straight to every output's region, if one can."""

    def __init__(self, source: RequestSource, counters: Counters) -> None:
        self.encoded, self.invocation, self.checked, self.pools = source
        self.counters = counters
        self.measure = self.invocation.config.measure
        self.output_names = [tensor.spec.name for tensor in self.checked.outputs]
        self.uses_buffers = any(map(self._buffer, (*self.checked.inputs, *self.checked.outputs)))
        self.native: NativeRequest | None = None
        """The request as the C loop runs it."""
        self.template: Request | None = None
        """The request in a slot, if this is that one with other shapes."""
        self.python_runs = 0
        self._positions = [at for at, argument in enumerate(self.invocation.outputs) if argument]
        self._places = [(self._region(t), self._buffer(t)) for t in self.checked.outputs]
        self._last_result: ExecutionResult | None = None
        self._packed: tuple[ExecutionResult | None, bytes] = None, b""

    @property
    def in_loop(self) -> NativeRequest | None:
        """What the C loop would run for its next call."""
        request = (self.template or self).native
        return None if not request or request.has_failed else request

    @cached_property
    def packed_inputs(self) -> memoryview:
        """For the table of running calls."""
        positions = [at for at, argument in enumerate(self.invocation.inputs) if argument]
        return pack_inputs(
            zip(positions, [t.shape or () for t in self.checked.inputs], strict=True)
        )

    def cancel(self) -> None:
        """With `can_cancel`: ends its run early, from another thread. It never runs again."""

    def declared_result(self) -> ExecutionResult:
        """The output shapes that the model and the request fix between them."""
        declared = [_OMITTED] * len(self.invocation.outputs)
        for position, (_, _, shape) in zip(self._positions, self.checked.outputs, strict=True):
            declared[position] = OutputShape((UNKNOWN,) if shape is None else shape, True, 0)
        return ExecutionResult(tuple(declared))

    def note_reply(self, result: ExecutionResult | None) -> bool:
        """Records what the client is told, and returns whether it has been told so already."""
        if self.native:
            return self.native.note_reply(result)
        earlier, self._last_result = self._last_result, result
        return result is earlier or result == earlier

    def packed_output_shapes(self, result: ExecutionResult) -> bytes:
        """The reply to a reshaped call. Empty if an output did not fit."""
        if result is not self._packed[0]:
            found = result.output_shapes
            fits = all(shape.is_sufficient for shape in found)
            self._packed = (
                result,
                packed_shapes.pack_outputs(found, self._positions) if fits else b"",
            )
        return self._packed[1]

    def regions(self) -> list[memoryview]:
        """Of the inputs, then the outputs, with any room for other shapes."""
        has_room = self.invocation.reshapable_inputs
        inputs = [self._region(tensor, has_room) for tensor in self.checked.inputs]
        return inputs + [region for region, _ in self._places]

    def store(self, arrays: Sequence[Array]) -> tuple[ExecutionResult, bool]:
        """Copies results to their regions if they all fit, and says whether they did."""
        data = [
            np.frombuffer(encode_strings(array), np.uint8) if array.dtype.hasobject else array
            for array in arrays
        ]
        result = self._describe([a.shape for a in arrays], [array.nbytes for array in data])
        if not all(shape.is_sufficient for shape in result.output_shapes):
            return result, False
        for (region, buffer), array in zip(self._places, data, strict=True):
            if buffer:
                buffer.write(array)
            else:
                np.ndarray(array.shape, array.dtype, buffer=region)[...] = array
            self.counters.bytes_copied += array.nbytes
        return result, True

    def _describe(self, found: Sequence[Shape], sizes: Sequence[int]) -> ExecutionResult:
        described = [_OMITTED] * len(self.invocation.outputs)
        outputs = zip(self._positions, self.checked.outputs, self._places, strict=True)
        for (at, tensor, (region, buffer)), shape, size in zip(outputs, found, sizes, strict=True):
            given = tensor.argument.dimensions
            if given is not None and not shapes.agree(given, shape):
                raise InvalidArgumentError(
                    f"output {tensor.spec.name!r} has shape {shape}, not {given}"
                )
            described[at] = OutputShape(shape, bool(buffer) or size <= len(region), size)
        return ExecutionResult(tuple(described))

    def _region(self, tensor: CheckedArgument, with_padding: bool = False) -> memoryview:
        """Empty for a driver buffer."""
        at = tensor.argument
        if isinstance(pool := self.pools[at.pool_index], DriverBuffer):
            return memoryview(b"")
        return pool.buf[at.offset : at.offset + at.length + at.padding * with_padding]

    def _buffer(self, tensor: CheckedArgument) -> DriverBuffer | None:
        pool = self.pools[tensor.argument.pool_index]
        return pool if isinstance(pool, DriverBuffer) else None
