"""A client of a model of tensors, and its requests, bound to the engine through tensor handles."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import byte_size, decode_strings
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Array, ExecutionResult, Shape
from nnburst_shared.contract.validation import CheckedArgument

from ...backends import Binding, Program
from ...backends.runner import RunnerOutputs, Value
from ...tensors import HOST, FactoryRegistry, TensorHandle, TensorInfo
from ..handling.handler import Call, ClientState, Handler
from ..handling.request import Request, RequestSource
from ..loop.request import NativeRun
from .carried_state import CarriedState
from .runners import RunnerKey


class TensorClient(ClientState):
    state: CarriedState | None = None
    """What the worker carries from call to call, for a model that was loaded with `state`."""

    def __init__(
        self,
        handler: Handler[Any],
        program: Program,
        registry: FactoryRegistry,
        earlier: "TensorClient | None",
    ) -> None:
        self.handler, self.registry = handler, registry
        self.has_run: bool = bool(earlier and earlier.has_run)
        """Whether its state may differ from the first."""
        self._has_own_program = program.interface.is_stateful
        self.program: Program = program.with_own_state() if self._has_own_program else program
        if earlier and self._has_own_program:
            self.program.take_over_state(earlier.program)

    @property
    def is_irreplaceable(self) -> bool:
        has_state = self.has_run and self.handler.interface.is_stateful
        return has_state or self.program.is_irreplaceable

    def bind(self, source: RequestSource) -> "TensorRequest":
        return TensorRequest(source, self)

    def add_burst(self) -> None:
        self.registry.acquire_memory()

    def remove_burst(self) -> None:
        self.registry.release_memory()

    def release_memory(self) -> None:
        if self._has_own_program:
            self.program.release_memory()

    def reset(self) -> None:
        self.has_run = False
        if self._has_own_program:
            self.program.reset()


class TensorRequest(Request):
    """Decides once, for each tensor, whether it is used in place or copied."""

    next_state: Sequence[Value] = ()
    """With `state`: from its latest run, until the call has succeeded."""

    def __init__(self, source: RequestSource, client: TensorClient) -> None:
        super().__init__(source, client.handler.counters)
        self.client = client
        self.staged_inputs: list[tuple[memoryview, TensorHandle]] = []
        self._bytes_imported = self._bytes_copied = self._bytes_in_place = 0
        checked = self.checked
        known = [(tensor, tensor.shape or ()) for tensor in checked.inputs]
        self.inputs = {tensor.spec.name: self._take_input(tensor, shape) for tensor, shape in known}
        extents = shapes.named_extents((tensor.spec, shape) for tensor, shape in known)
        taken = {t.spec.name: self._take_output(t, extents) for t in checked.outputs}
        outputs = {name: handle for name, (handle, _) in taken.items()}
        self._outputs = [handle for handle in outputs.values() if handle]
        self._read_buffers = list(filter(None, map(self._buffer, checked.inputs)))
        self._written_buffers = list(filter(None, map(self._buffer, checked.outputs)))
        self._in_place_shapes = None
        if all(is_imported for _, is_imported in taken.values()):
            infos = [handle.info for handle in self._outputs]
            found, sizes = [info.shape for info in infos], [info.nbytes for info in infos]
            self.in_place_result, self._bytes_in_place = self._describe(found, sizes), sum(sizes)
            if not self._written_buffers:
                self._in_place, self._in_place_shapes = self._output_arrays(), found
        self._binding = self._bind(outputs)
        self.can_cancel = type(self._binding).cancel is not Binding.cancel

    @property
    def runner_key(self) -> RunnerKey:
        outputs = RunnerOutputs(tuple(self.output_names))
        return RunnerKey(tuple(self.inputs), outputs, self.invocation.config)

    def answer(self, call: Call[Request], outputs: Sequence[Array] | None) -> ExecutionResult:
        """Runs the call, unless `outputs` are its rows of a batch, and stores the results."""
        self.client.has_run = True
        if outputs is None and self.staged_inputs:
            self.copy_inputs()  # Before the check: a call that is still wanted has its own inputs.
        call.start()
        if outputs is None:
            outputs = self._run_with_buffers() if self.uses_buffers else self._binding.run()
        counters = self.counters
        counters.bytes_imported += self._bytes_imported
        counters.bytes_copied += self._bytes_copied
        if outputs is None and self.in_place_result:
            counters.bytes_imported += self._bytes_in_place
            return call.store(None)
        return call.store(outputs or self._output_arrays())

    def native_run(self) -> NativeRun | None:
        call = self._binding.native_call()
        return NativeRun(call) if call else None

    def cancel(self) -> None:
        self._binding.cancel()

    def copy_inputs(self) -> None:
        for region, handle in self.staged_inputs:
            dtype, shape = handle.info
            handle.write(
                decode_strings(region, shape)
                if dtype.hasobject
                else np.ndarray(shape, dtype, buffer=region)
            )

    def store(self, arrays: Sequence[Array]) -> tuple[ExecutionResult, bool]:
        if not self.in_place_result or [array.shape for array in arrays] != self._in_place_shapes:
            return super().store(arrays)
        for target, array in zip(self._in_place, arrays, strict=True):
            target[...] = array
        self.counters.bytes_copied += self._bytes_in_place
        return self.in_place_result, True

    def _bind(self, outputs: Mapping[str, TensorHandle | None]) -> Binding:
        return self.client.program.bind(self.inputs, outputs, self.invocation.config)

    def _run_with_buffers(self) -> Sequence[Array] | None:
        """Keeps track of which buffers hold a value."""
        for buffer in self._written_buffers:
            buffer.mark(False)
        for buffer in self._read_buffers:
            buffer.check_initialised()
        if (results := self._binding.run()) is None:
            for buffer in self._written_buffers:
                buffer.mark(True)
        return results

    def _output_arrays(self) -> list[Array]:
        return [out.array if out.target == "cpu" else out.fetch() for out in self._outputs]

    def _handle(
        self, tensor: CheckedArgument, shape: Shape, may_import: bool = True
    ) -> tuple[TensorHandle, bool]:
        if buffer := self._buffer(tensor):
            return buffer.handle, True
        info = TensorInfo(tensor.spec.dtype, shape)
        try:
            return self.client.registry.handle_for(self._region(tensor), info, HOST, may_import)
        except ValueError as error:  # Empty, so that it fits, but with absurd other extents.
            raise InvalidArgumentError(f"{tensor.spec.name!r} of shape {shape}: {error}") from None

    def _take_input(self, tensor: CheckedArgument, shape: Shape) -> TensorHandle:
        # A caller that has given up may overwrite its inputs, which must not reach the state.
        is_stateful = self.client.program.interface.is_stateful
        handle, is_imported = self._handle(tensor, shape, may_import=not is_stateful)
        if is_imported:
            self._bytes_imported += tensor.argument.length
        else:
            self._bytes_copied += tensor.argument.length
            self.staged_inputs.append((self._region(tensor), handle))
        return handle

    def _take_output(
        self, tensor: CheckedArgument, extents: dict[str, int]
    ) -> tuple[TensorHandle | None, bool]:
        shape = shapes.predict(tensor.spec, extents) if tensor.shape is None else tensor.shape
        if shape is None or byte_size(tensor.spec.dtype, shape) > tensor.argument.length:
            return None, False
        return self._handle(tensor, shape)
