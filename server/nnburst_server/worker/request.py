"""A validated request, bound to the engine through tensor handles."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnburst_shared.channel import packed_shapes
from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import byte_size, decode_strings, encode_strings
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

from ..running_calls import pack_inputs
from ..tensors import HOST, TensorHandle, TensorInfo
from .buffers import BufferBinding, DriverBuffer
from .model import WorkerModel
from .native_request import NativeRequest

_OMITTED = OutputShape((), True, 0)


class _Output(NamedTuple):
    name: str
    position: int
    region: memoryview
    dimensions: Shape | None
    """As the caller gave them."""
    handle: TensorHandle | None
    buffer: DriverBuffer | None


class BoundRequest:
    """Decides once, for each tensor, whether it is used in place or copied."""

    def __init__(
        self,
        model: WorkerModel,
        encoded: bytes,
        invocation: Invocation,
        request: CheckedRequest,
        pools: Sequence[Segment | DriverBuffer],
    ) -> None:
        self.encoded = encoded
        self.invocation = invocation
        self.measure = invocation.config.measure
        self.checked = request
        self.pools = pools
        self.native: NativeRequest | None = None
        """The request as the C loop runs it."""
        self.template: BoundRequest | None = None
        """The request in a slot, if this is that one with other shapes."""
        self.python_runs = 0
        self._last_result: ExecutionResult | None = None
        self._packed: tuple[ExecutionResult | None, bytes] = None, b""
        self.staged_inputs: list[tuple[memoryview, TensorHandle]] = []
        self.input_bytes_imported = self.input_bytes_copied = 0
        self.output_bytes_imported = 0
        self.in_place_result: ExecutionResult | None = None
        """The result of a run that writes straight to every output's region, if one can."""
        self._model = model

        known = [(tensor, tensor.shape or ()) for tensor in request.inputs]
        self.inputs = {tensor.spec.name: self._take_input(tensor, shape) for tensor, shape in known}
        extents = shapes.named_extents((tensor.spec, shape) for tensor, shape in known)
        positions = [i for i, argument in enumerate(invocation.outputs) if argument]
        self._outputs: list[_Output] = []
        imported, declared = [], [_OMITTED] * len(invocation.outputs)
        for position, tensor in zip(positions, request.outputs, strict=True):
            shape = shapes.predict(tensor.spec, extents) if tensor.shape is None else tensor.shape
            handle, is_imported = self._take_output(tensor, shape)
            region, dimensions = self._region(tensor), tensor.argument.dimensions
            name, buffer = tensor.spec.name, self._buffer(tensor)
            self._outputs.append(_Output(name, position, region, dimensions, handle, buffer))
            imported.append(is_imported)
            declared[position] = OutputShape(
                (UNKNOWN,) if tensor.shape is None else tensor.shape, True, 0
            )
        self.declared_result = ExecutionResult(tuple(declared))
        """The output shapes that the model and the request fix between them."""
        read = [buffer for buffer in map(self._buffer, request.inputs) if buffer]
        written = [output.buffer for output in self._outputs if output.buffer]
        self.uses_buffers = bool(read or written)
        self._imported_shapes = None
        if all(imported):
            infos = [output.handle.info for output in self._outputs if output.handle]
            self.in_place_result = self._describe(infos, [info.nbytes for info in infos])
            self.output_bytes_imported = sum(info.nbytes for info in infos)
            if not written:
                self._imported, self._imported_shapes = (
                    self.output_arrays(),
                    [i.shape for i in infos],
                )
        self.output_names = [output.name for output in self._outputs]
        outputs = {output.name: output.handle for output in self._outputs}
        self.engine_binding = model.program.bind(self.inputs, outputs, invocation.config)
        self.binding = self.engine_binding
        if self.uses_buffers:
            self.binding = BufferBinding(self.binding, read, written)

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

    def note_reply(self, result: ExecutionResult | None) -> bool:
        """Records what the client is told, and returns whether it has been told so already."""
        if self.native:
            return self.native.note_reply(result)
        earlier, self._last_result = self._last_result, result
        return result is earlier or result == earlier

    def packed_output_shapes(self, result: ExecutionResult) -> bytes:
        """The reply to a reshaped call. Empty if an output did not fit."""
        if result is not self._packed[0]:
            fits = all(shape.is_sufficient for shape in result.output_shapes)
            wanted = [output.position for output in self._outputs]
            self._packed = (
                result,
                packed_shapes.pack_outputs(result.output_shapes, wanted) if fits else b"",
            )
        return self._packed[1]

    def regions(self) -> list[memoryview]:
        """Of the inputs, then the outputs, with any room for other shapes."""
        has_room = self.invocation.reshapable_inputs
        inputs = [self._region(tensor, has_room) for tensor in self.checked.inputs]
        return inputs + [output.region for output in self._outputs]

    def copy_inputs(self) -> None:
        for region, handle in self.staged_inputs:
            dtype, shape = handle.info
            handle.write(
                decode_strings(region, shape)
                if dtype.hasobject
                else np.ndarray(shape, dtype, buffer=region)
            )

    def output_arrays(self) -> list[Array]:
        handles = [output.handle for output in self._outputs if output.handle]
        return [handle.array if handle.target == "cpu" else handle.fetch() for handle in handles]

    def store(self, arrays: Sequence[Array]) -> tuple[ExecutionResult, bool]:
        """Copies results to their regions if they all fit, and says whether they did."""
        if self.in_place_result and [array.shape for array in arrays] == self._imported_shapes:
            for target, array in zip(self._imported, arrays, strict=True):
                target[...] = array
            self._model.counters.bytes_copied += self.output_bytes_imported
            return self.in_place_result, True
        data = [
            np.frombuffer(encode_strings(array), np.uint8) if array.dtype.hasobject else array
            for array in arrays
        ]
        result = self._describe(arrays, [array.nbytes for array in data])
        if not all(shape.is_sufficient for shape in result.output_shapes):
            return result, False
        for output, array in zip(self._outputs, data, strict=True):
            if output.buffer:
                output.buffer.write(array)
            else:
                np.ndarray(array.shape, array.dtype, buffer=output.region)[...] = array
            self._model.counters.bytes_copied += array.nbytes
        return result, True

    def _describe(
        self, arrays: Sequence[Array | TensorInfo], sizes: Sequence[int]
    ) -> ExecutionResult:
        described = [_OMITTED] * len(self.invocation.outputs)
        for output, array, size in zip(self._outputs, arrays, sizes, strict=True):
            if output.dimensions is not None and not shapes.agree(output.dimensions, array.shape):
                raise InvalidArgumentError(
                    f"output {output.name!r} has shape {array.shape}, not {output.dimensions}"
                )
            fits = bool(output.buffer) or size <= len(output.region)
            described[output.position] = OutputShape(array.shape, fits, size)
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

    def _handle(
        self, tensor: CheckedArgument, shape: Shape, may_import: bool = True
    ) -> tuple[TensorHandle, bool]:
        if buffer := self._buffer(tensor):
            return buffer.handle, True
        info = TensorInfo(tensor.spec.dtype, shape)
        try:
            return self._model.registry.handle_for(self._region(tensor), info, HOST, may_import)
        except ValueError as error:  # Empty, so that it fits, but with absurd other extents.
            raise InvalidArgumentError(f"{tensor.spec.name!r} of shape {shape}: {error}") from None

    def _take_input(self, tensor: CheckedArgument, shape: Shape) -> TensorHandle:
        # A caller that has given up may overwrite its inputs, which must not reach the state.
        is_stateful = self._model.engine.interface.is_stateful
        handle, is_imported = self._handle(tensor, shape, may_import=not is_stateful)
        if is_imported:
            self.input_bytes_imported += tensor.argument.length
        else:
            self.input_bytes_copied += tensor.argument.length
            self.staged_inputs.append((self._region(tensor), handle))
        return handle

    def _take_output(
        self, tensor: CheckedArgument, shape: Shape | None
    ) -> tuple[TensorHandle | None, bool]:
        if shape is None or byte_size(tensor.spec.dtype, shape) > tensor.argument.length:
            return None, False
        return self._handle(tensor, shape)
