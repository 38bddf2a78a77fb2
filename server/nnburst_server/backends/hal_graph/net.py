"""Builds an ONNX graph from tensors whose shapes are known. Misuse raises ValueError. No I/O."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from nnburst_shared.contract.types import Array, Shape
from nnburst_shared.graph.types import Operand

FLOAT = np.dtype(np.float32)
_OPSET, _IR_VERSION = 21, 10


class Codes(NamedTuple):
    """What a quantised tensor's integers stand for: (code - zero_point) * scale."""

    scale: Any
    """A float, or an array that broadcasts against the operand."""
    zero_point: int
    offset: int = 0
    """What was added to the operand's own codes, and its zero point, to make them unsigned."""


class _Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    captures: Sequence[str] = ()


@dataclass(eq=False, slots=True)
class Tensor:
    net: Net
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    codes: Codes | None = None
    transposed_from: tuple[Tensor, Sequence[int]] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def real(self) -> Tensor:
        """The values that it stands for. Only a quantised tensor changes."""
        if not self.codes:
            return self
        scale, zero_point, _ = self.codes
        if isinstance(scale, np.ndarray):
            return (self.cast(FLOAT) - zero_point) * scale
        scale = self.net.constant(scale, FLOAT)
        return self.apply("DequantizeLinear", scale, zero_point, dtype=FLOAT)

    def apply(
        self,
        operator: str,
        *others: Any,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        **attributes: Any,
    ) -> Tensor:
        """A node that takes this tensor first. Numbers among `others` get its dtype.

        Unless `shape` says otherwise, the inputs broadcast.
        """
        inputs = [self, *(self.net.tensor(other, self.dtype) for other in others)]
        if shape is None:
            shape = np.broadcast_shapes(*(t.shape for t in inputs)) if others else self.shape
        kind = self.dtype if dtype is None else np.dtype(dtype)
        return self.net.node(operator, inputs, [(tuple(shape), kind)], **attributes)[0]

    def move(self, operator: str, *others: Any, shape: Sequence[int], **attributes: Any) -> Tensor:
        """The same, for a node that only picks and rearranges, so that codes keep their meaning."""
        return self.apply(operator, *others, shape=shape, **attributes).meaning(self.codes)

    def meaning(self, codes: Codes | None) -> Tensor:
        return replace(self, codes=codes, transposed_from=None)

    def axis(self, axis: int) -> int:
        return normalise_axis(axis, self.rank)

    def expect(self, name: str, *shape: int) -> Tensor:
        if self.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {self.shape}")
        return self

    def cast(self, dtype: DTypeLike) -> Tensor:
        if self.dtype == dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: int) -> Tensor:
        if min(shape, default=0) < 0 or math.prod(shape) != self.size:
            raise ValueError(f"a tensor of shape {self.shape} cannot take the shape {shape}")
        if shape == self.shape:
            return self
        return self.move("Reshape", self.net.indices(shape), shape=shape, allowzero=int(0 in shape))

    def transpose(self, *order: int) -> Tensor:
        """Undoes an earlier transpose where it can, so that layers meet in NCHW."""
        source = self
        if self.transposed_from:
            source, first = self.transposed_from
            order = tuple(first[axis] for axis in order)
        if order == tuple(range(self.rank)):
            return source
        result = source.move("Transpose", shape=[source.shape[a] for a in order], perm=order)
        result.transposed_from = source, order
        return result

    def cut(self, cuts: Mapping[int, slice]) -> Tensor:
        """As Python slices, on the axes that are given."""
        picks = {axis: range(self.shape[axis])[cut] for axis, cut in cuts.items()}
        ends = [p.stop if p.stop >= 0 else -self.shape[axis] - 1 for axis, p in picks.items()]
        bounds = [p.start for p in picks.values()], ends, [*picks], [p.step for p in picks.values()]
        shape = [len(picks.get(axis, range(extent))) for axis, extent in enumerate(self.shape)]
        return self.move("Slice", *map(self.net.indices, bounds), shape=shape)

    def gather(self, indices: Tensor, axis: int) -> Tensor:
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return self.move("Gather", indices, shape=shape, axis=axis)

    def split(self, count: int, axis: int) -> list[Tensor]:
        if count < 1 or self.shape[axis] % count:
            raise ValueError(f"axis {axis} of {self.shape} has no {count} equal parts")
        shape = with_extent(self.shape, axis, self.shape[axis] // count)
        kinds = [(shape, self.dtype)] * count
        parts = self.net.node("Split", [self], kinds, axis=axis, num_outputs=count)
        return [part.meaning(self.codes) for part in parts]

    def reduce(self, operator: str, axes: Sequence[int]) -> Tensor:
        """Keeps the rank."""
        shape = [1 if axis in axes else extent for axis, extent in enumerate(self.shape)]
        return self.apply(operator, self.net.indices(axes), shape=shape) if axes else self

    def where(self, chosen: Tensor, otherwise: Any) -> Tensor:
        return self.apply(
            "Where", chosen, self.net.tensor(otherwise, chosen.dtype), dtype=chosen.dtype
        )

    def __add__(self, other: Any) -> Tensor:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> Tensor:
        return self.net.constant(other, self.dtype) - self

    def __mul__(self, other: Any) -> Tensor:
        return self if isinstance(other, float) and other == 1 else self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.apply("Div", other)

    def __lt__(self, other: Any) -> Tensor:
        return self.apply("Less", other, dtype=bool)

    def __matmul__(self, other: Tensor) -> Tensor:
        if self.shape[-1] != other.shape[-2]:
            raise ValueError(f"matrices of shapes {self.shape} and {other.shape} have no product")
        return self.apply("MatMul", other, shape=(*self.shape[:-1], other.shape[-1]))


class Net:
    def __init__(self) -> None:
        self.results: Sequence[Operand] = ()
        """The outputs of the operation that is being lowered."""
        self._names = map("t{}".format, itertools.count())
        self._nodes: list[_Node] = []
        self._constants: dict[str, Array] = {}
        self._numbers: dict[tuple[np.dtype[Any], Shape, bytes], Tensor] = {}

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Tensor:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 8 else None
        if key in self._numbers:
            return self._numbers[key]
        tensor = Tensor(self, next(self._names), array.shape, array.dtype)
        self._constants[tensor.name] = array
        if key:
            self._numbers[key] = tensor
        return tensor

    def indices(self, values: Any) -> Tensor:
        return self.constant(values, np.int64)

    def tensor(self, value: Any, dtype: DTypeLike) -> Tensor:
        return value if isinstance(value, Tensor) else self.constant(value, dtype)

    def node(
        self,
        operator: str,
        inputs: Sequence[Tensor],
        kinds: Sequence[tuple[Shape, np.dtype[Any]]],
        **attributes: Any,
    ) -> list[Tensor]:
        outputs = [Tensor(self, next(self._names), *kind) for kind in kinds]
        self._nodes.append(_Node(operator, _names(inputs), _names(outputs), attributes))
        return outputs

    def scan(
        self,
        step: Callable[..., Sequence[Tensor]],
        states: Sequence[Tensor],
        xs: Tensor,
        back: bool,
    ) -> list[Tensor]:
        """The last states, then the first state at every time. `step` takes an x and the states."""
        outer, self._nodes = self._nodes, []
        kinds = [(state.shape, state.dtype) for state in states]
        inputs = [Tensor(self, next(self._names), *k) for k in (*kinds, (xs.shape[1:], xs.dtype))]
        updated = step(inputs[-1], *inputs[:-1])
        outputs = [tensor.apply("Identity") for tensor in (*updated, updated[0])]
        inner, self._nodes = self._nodes, outer
        results = self.node(
            "Scan",
            [*states, xs],
            [*kinds, ((xs.shape[0], *states[0].shape), states[0].dtype)],
            body=_graph(inner, inputs, outputs, {}),
            num_scan_inputs=1,
            scan_input_directions=[int(back)],
            scan_output_directions=[int(back)],
        )
        outer[-1] = outer[-1]._replace(captures=[name for n in inner for name in n.inputs])
        return results

    def export(
        self, inputs: Sequence[Tensor], outputs: Mapping[str, Tensor]
    ) -> tuple[bytes, set[str]]:
        """The model, with only the nodes that the outputs need, and the inputs that they read."""
        nodes = [_Node("Identity", [t.name], [name], {}) for name, t in outputs.items()]
        needed = {tensor.name for tensor in outputs.values()}
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs, node.captures)
                nodes.append(node)
        read = [tensor for tensor in inputs if tensor.name in needed]
        graph = _graph(
            nodes[::-1],
            read,
            [replace(tensor, name=name) for name, tensor in outputs.items()],
            {name: array for name, array in self._constants.items() if name in needed},
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets)
        return model.SerializeToString(), set(_names(read))


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first = tensors[0]
    if len({with_extent(tensor.shape, axis, 0) for tensor in tensors}) > 1:
        shapes = ", ".join(str(tensor.shape) for tensor in tensors)
        raise ValueError(f"the shapes {shapes} differ on an axis other than {axis}")
    shape = with_extent(first.shape, axis, sum(tensor.shape[axis] for tensor in tensors))
    first, *others = [tensor for tensor in tensors if tensor.size] or tensors
    return first.move("Concat", *others, shape=shape, axis=axis) if others else first


def normalise_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} at rank {rank}")
    return axis % rank


def with_extent(shape: Shape, axis: int, *extents: int) -> Shape:
    """`shape`, with one axis replaced by any number."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _names(tensors: Sequence[Tensor]) -> list[str]:
    return [tensor.name for tensor in tensors]


def _graph(
    nodes: Sequence[_Node],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    constants: Mapping[str, Array],
) -> onnx.GraphProto:
    def declare(tensor: Tensor) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(tensor.dtype)
        return helper.make_tensor_value_info(tensor.name, element, tensor.shape)

    graph = helper.make_graph([], "lowered", [*map(declare, inputs)], [*map(declare, outputs)])
    for operator, reads, writes, attributes, _ in nodes:
        node = graph.node.add(op_type=operator, input=reads, output=writes)
        node.attribute.extend(itertools.starmap(helper.make_attribute, attributes.items()))
    graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in constants.items())
    return graph
