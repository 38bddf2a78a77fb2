"""Cuts a graph into runs of operations that can be lowered together, and lowers one. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract.shapes import is_known
from nnburst_shared.contract.types import Array, Shape
from nnburst_shared.graph.signatures import OperandSpec
from nnburst_shared.graph.types import DTYPES, declared_shape

from . import quantisation
from .activation import clamp
from .families import LOWERINGS
from .graph import LoweringGraph, OperationCall
from .net import Net, Tensor

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class GraphSegment(NamedTuple):
    calls: list[OperationCall]
    reads: list[int]
    """The operands that come from outside it, constants aside."""
    parameters: list[int]
    """Those of them whose values the lowering depends on."""
    writes: list[int]
    """The operands that are needed after it."""

    @property
    def is_lowered(self) -> bool:
        """If not, it is one call of control flow or of a NumPy operator."""
        return self.calls[0].name in LOWERINGS


class Lowered(NamedTuple):
    onnx: bytes
    given: Mapping[int, Shape]
    inputs: list[int]
    """Those of `given` that it reads."""
    shapes: dict[int, Shape]
    """Of the segment's `writes`."""


def value_name(index: int) -> str:
    """What an operand is called as an input or output of a lowered segment."""
    return f"operand_{index}"


def cut(graph: LoweringGraph) -> list[GraphSegment]:
    """A run ends where a parameter has been computed, and around what ONNX cannot express."""
    runs: list[list[OperationCall]] = [[]]
    computed: set[int] = set()
    for call in graph.calls:
        is_lowered = call.name in LOWERINGS
        if not is_lowered or not computed.isdisjoint(_parameters(graph, call)):
            runs.append([])
            computed = set()
        runs[-1].append(call)
        computed.update(call.outputs)
        if not is_lowered:
            runs.append([])
    segments, needed = [], set(graph.outputs)
    for calls in filter(None, reversed(runs)):
        written = dict.fromkeys(index for call in calls for index in call.outputs)
        read = dict.fromkeys(index for call in calls for _, index in call.inputs)
        reads = [i for i in read if i not in written and i not in graph.constants]
        parameters = {index for call in calls for index in _parameters(graph, call)}
        if writes := [index for index in written if index in needed]:
            segments.append(
                GraphSegment(calls, reads, [i for i in reads if i in parameters], writes)
            )
            needed.update(reads)
    return segments[::-1]


def _parameters(graph: LoweringGraph, call: OperationCall) -> list[int]:
    found = [index for spec, index in call.inputs if spec.is_parameter]
    if call.name == "SLICE":  # With a fixed size, where it begins has no bearing on any shape.
        size = graph.constants.get(found[1])
        return found if size is None or (size <= 0).any() else found[1:]
    return found


def lower(
    graph: LoweringGraph,
    segment: GraphSegment,
    shapes: Mapping[int, Shape],
    parameters: Mapping[int, Array],
) -> Lowered:
    """`shapes` has the operands of `segment.reads` that have values."""
    tracer = _Tracer(graph, shapes, parameters)
    for call in segment.calls:
        with graph.blaming(call):
            tracer.trace(call)
    results = {index: tracer.tensors[index] for index in segment.writes}
    outputs = {value_name(i): quantisation.leave(t, graph.operands[i]) for i, t in results.items()}
    onnx, read = tracer.net.export(list(tracer.inputs.values()), outputs)
    inputs = [index for index in tracer.inputs if value_name(index) in read]
    return Lowered(onnx, shapes, inputs, {index: tensor.shape for index, tensor in results.items()})


def lower_declared(graph: LoweringGraph, segments: Sequence[GraphSegment]) -> dict[int, Lowered]:
    """By position, the segments that depend on nothing that only a request can tell."""
    optional, known, lowered = graph.optional_inputs(), dict[int, Shape](), {}
    for position, segment in enumerate(segments):
        if segment.is_lowered and not segment.parameters and optional.isdisjoint(segment.reads):
            found = {i: known.get(i, declared_shape(graph.operands[i])) for i in segment.reads}
            if all(map(is_known, found.values())):
                lowered[position] = lower(
                    graph, segment, {i: s or () for i, s in found.items()}, {}
                )
                known |= lowered[position].shapes
    return lowered


class _Tracer:
    """Does what all lowerings share: layout, fused activation, quantisation, empty results."""

    def __init__(
        self, graph: LoweringGraph, shapes: Mapping[int, Shape], parameters: Mapping[int, Array]
    ) -> None:
        self.net = net = Net()
        self.inputs = {
            index: Tensor(net, value_name(index), shape, DTYPES[graph.operands[index].type])
            for index, shape in shapes.items()
        }
        self.tensors = {
            index: quantisation.enter(tensor, graph.operands[index])
            for index, tensor in self.inputs.items()
        }
        self._graph = graph
        self._parameters = parameters

    def trace(self, call: OperationCall) -> None:
        graph = self._graph
        given = graph.arguments(call, self._shape, self._value)
        activation, is_nhwc = given.pop("act", 0), not given.pop("nchw", True)
        if is_nhwc:
            given["x"] = given["x"].transpose(*_TO_NCHW)
            if extents := given.get("output_shape"):
                given["output_shape"] = [extents[axis] for axis in _TO_NCHW]
        self.net.results = [graph.operands[index] for index in call.outputs]
        made = LOWERINGS[call.name](**given)
        results = [made] if isinstance(made, Tensor) else made
        graph.check_result_count(call, len(results))
        for index, result in zip(call.outputs, results, strict=True):
            result = quantisation.convert(clamp(result, activation), graph.operands[index])
            if is_nhwc:
                result = result.transpose(*_TO_NHWC)
            shape = graph.fit_shape(index, result.shape)
            if not result.size:  # Many of the engine's kernels refuse empty tensors.
                result = self.net.constant(np.empty(shape, result.dtype)).meaning(result.codes)
            self.tensors[index] = result.reshape(*shape)

    def _shape(self, index: int) -> Shape | None:
        found = self.tensors.get(index) or self._graph.constants.get(index)
        return None if found is None else found.shape

    def _value(self, spec: OperandSpec, index: int) -> Any:
        known = self._parameters.get(index, self._graph.constants.get(index))
        if spec.is_parameter and known is not None:
            return known.tolist()
        if index not in self.tensors:
            operand = self._graph.operands[index]
            self.tensors[index] = quantisation.enter(self.net.constant(known), operand)
        return self.tensors[index]
