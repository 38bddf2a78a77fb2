"""Carries out a graph's segments: lowered ones, NumPy operators, IF and WHILE."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.contract.types import Array, ExecutionConfig, Shape
from nnburst_shared.graph.signatures import OperandSpec
from nnburst_shared.system.clock import now

from ...contexts.cpu import CpuContext
from ...contexts.operators.arguments import Stored
from ...tensors import SharedMemoryFactory, TensorHandle, TensorInfo
from .. import Binding, Program
from .graph import LoweringGraph
from .quantisation import dequantise_array, store_array
from .segment import GraphSegment, Lowered, lower, value_name

Values = dict[int, Array]
"""By operand. One that has no value is missing."""

_MOST_VARIANTS = 64
_MOST_VARIANT_BYTES = 256 << 20
_IN_PLACE = SharedMemoryFactory()


class RunState:
    """What the steps of one binding share."""

    def __init__(self, config: ExecutionConfig) -> None:
        self.config = config
        self.is_cancelled = False
        self.binding: Binding | None = None

    def check(self) -> None:
        if self.is_cancelled:
            raise MissedDeadlineError("the execution was cancelled")


class Variant(NamedTuple):
    """A segment, prepared for one set of shapes and parameters."""

    program: Program
    inputs: list[int]
    shapes: dict[int, Shape]
    size: int


class LoweredStep:
    def __init__(
        self,
        graph: LoweringGraph,
        segment: GraphSegment,
        prepare: Callable[[GraphSegment, Lowered, bytes], Program],
    ) -> None:
        self.segment = segment
        self._graph = graph
        self._prepare = prepare
        self._lock = threading.Lock()
        self._variants: dict[Hashable, Variant] = {}

    def add(self, lowered: Lowered, compiled: bytes) -> Variant:
        """For a segment without parameters."""
        variant = self._variants[*lowered.given.items()] = self._new_variant(lowered, compiled)
        return variant

    def variant(self, given: Mapping[int, Shape], parameters: Values) -> Variant:
        key = (*given.items(), *(array.tobytes() for array in parameters.values()))
        with self._lock:
            if not (variant := self._variants.pop(key, None)):
                variant = self._new_variant(lower(self._graph, self.segment, given, parameters))
                self._make_room(variant.size)
            self._variants[key] = variant
        return variant

    def __call__(self, values: Values, run: RunState) -> None:
        _, reads, parameters, writes = self.segment
        variant = self.variant(
            {index: values[index].shape for index in reads if index in values},
            {index: values[index] for index in parameters if index in values},
        )
        inputs = {value_name(index): _handle(values[index]) for index in variant.inputs}
        outputs = dict.fromkeys(map(value_name, writes))
        run.binding = binding = variant.program.bind(inputs, outputs, run.config)
        try:
            run.check()
            values.update(zip(writes, binding.run() or (), strict=True))
        finally:
            run.binding = None

    def _new_variant(self, lowered: Lowered, compiled: bytes = b"") -> Variant:
        program = self._prepare(self.segment, lowered, compiled)
        return Variant(program, lowered.inputs, lowered.shapes, len(lowered.onnx))

    def _make_room(self, size: int) -> None:
        variants = self._variants
        while variants and (
            len(variants) >= _MOST_VARIANTS
            or size + sum(variant.size for variant in variants.values()) > _MOST_VARIANT_BYTES
        ):
            del variants[next(iter(variants))]


def _handle(array: Array) -> TensorHandle:
    handle = TensorHandle(_IN_PLACE, TensorInfo(array.dtype, array.shape))
    handle.import_memory(np.require(array, requirements=("C", "A")))
    return handle


class _SingleStep(ABC):
    def __init__(self, graph: LoweringGraph, segment: GraphSegment) -> None:
        self.segment = segment
        self._graph = graph
        [self._call] = segment.calls

    def __call__(self, values: Values, run: RunState) -> None:
        graph, call = self._graph, self._call

        def find(index: int) -> Array | None:
            return values.get(index, graph.constants.get(index))

        with graph.blaming(call):
            results = self._compute(find, run)
            graph.check_result_count(call, len(results))
            for index, result in zip(call.outputs, results, strict=True):
                values[index] = result.reshape(graph.fit_shape(index, result.shape))

    @abstractmethod
    def _compute(self, find: Callable[[int], Any], run: RunState) -> Sequence[Array]: ...


Step = LoweredStep | _SingleStep


class _NumpyStep(_SingleStep):
    def __init__(self, graph: LoweringGraph, segment: GraphSegment, cpu: CpuContext) -> None:
        super().__init__(graph, segment)
        self._operator = cpu.create_operator(self._call.name)

    def _compute(self, find: Callable[[int], Any], run: RunState) -> Sequence[Array]:
        graph, (compute, takes_codes) = self._graph, self._operator

        def value(spec: OperandSpec, index: int) -> Any:
            array, operand = find(index), graph.operands[index]
            if spec.is_parameter:
                return array.tolist()
            if takes_codes:
                return Stored(array, operand.scale, operand.zero_point)
            return dequantise_array(array, operand)

        given = graph.arguments(self._call, lambda i: getattr(find(i), "shape", None), value)
        is_nchw = given.pop("nchw", False)
        if is_nchw:
            given = {n: v.transpose(0, 2, 3, 1) if np.ndim(v) == 4 else v for n, v in given.items()}
        results = []
        with np.errstate(all="ignore"):
            for index, result in zip(self._call.outputs, compute(**given), strict=True):
                operand = graph.operands[index]
                if is_nchw and result.ndim == 4:
                    result = result.transpose(0, 3, 1, 2)
                results.append(store_array(result, operand, takes_codes))
        return results


class Routine:
    """A subgraph that can be called."""

    def __init__(self, graph: LoweringGraph, steps: Sequence[Step]) -> None:
        self.graph = graph
        self.steps = steps
        kept = set(graph.outputs)
        last_reader = {index: step for step in steps for index in step.segment.reads}
        self._spent = [
            [i for i in step.segment.reads if last_reader[i] is step and i not in kept]
            for step in steps
        ]

    def execute(self, values: Values, run: RunState) -> None:
        for step, spent in zip(self.steps, self._spent, strict=True):
            run.check()
            step(values, run)
            for index in spent:
                values.pop(index, None)

    def call(self, arguments: Sequence[Array], run: RunState) -> list[Array]:
        values = dict(zip(self.graph.inputs, arguments, strict=True))
        for index, array in values.items():
            self.graph.fit_shape(index, array.shape)
        self.execute(values, run)
        return [values[index] for index in self.graph.outputs]


class _ControlStep(_SingleStep):
    """ONNX's Loop has no time limit, and its bodies run on no accelerator. So these run here."""

    def __init__(
        self, graph: LoweringGraph, segment: GraphSegment, routines: Mapping[int, Routine]
    ) -> None:
        super().__init__(graph, segment)
        inputs = self._call.inputs
        self._values = [index for spec, index in inputs if spec.is_variadic]
        self._first, self._second = (
            routines[graph.operands[index].location.offset]
            for spec, index in inputs
            if spec.kind == "subgraph"
        )

    def _compute(self, find: Callable[[int], Any], run: RunState) -> Sequence[Array]:
        values = list(map(find, self._values))
        if self._call.name == "IF":
            chosen = self._first if find(self._call.inputs[0][1]).item() else self._second
            return chosen.call(values, run)
        timeout = run.config.loop_timeout
        timeout = limits.DEFAULT_LOOP_TIMEOUT_NS if timeout is None else timeout
        end = now() + timeout
        while self._first.call(values, run)[0].item():
            if now() > end:
                raise MissedDeadlineError(f"a WHILE ran past its timeout of {timeout / 1e9:g} s")
            results = self._second.call(values, run)
            values[: len(results)] = results
        # Copied, since after no iteration they are the request's own memory.
        return [array.copy() for array in values[: len(self._call.outputs)]]


def single_step(
    graph: LoweringGraph, segment: GraphSegment, routines: Mapping[int, Routine], cpu: CpuContext
) -> Step:
    if segment.calls[0].name in ("IF", "WHILE"):
        return _ControlStep(graph, segment, routines)
    return _NumpyStep(graph, segment, cpu)
