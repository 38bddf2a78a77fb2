"""An ONNX graph, in the terms in which its rows are followed."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnburst_shared.contract.shapes import open_axes
from nnburst_shared.contract.types import Interface

from ..rows import EVERY_AXIS, Operation, RowAxes, RowFindings, follow, misnamed_output
from .row_rules import (
    DYNAMIC_QUANTISERS,
    FIRST_SIZING_INPUT,
    RESHAPES,
    SIZED_BY_DATA,
    Axes,
    axes_of_inputs,
)
from .row_shapes import ROWS, Extents, row_axis, shapes_of, with_rows_marked

_STANDARD_DOMAINS = "", "ai.onnx"
_ENGINE_DOMAINS = *_STANDARD_DOMAINS, "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"
_SHAPE_READERS = "Shape", "Size"
# These often work on other axes of unknown extent, so a guess at the rows' axis would mislead.
_NEED_KNOWN_ROWS = (
    *("Concat", "Conv", "ConvTranspose", "GatherElements", "Gemm", "MatMul", "Slice", "Split"),
)
_LARGEST_SHAPE_TENSOR = 64
_EPSILONS: Mapping[int, float] = {
    onnx.TensorProto.FLOAT16: 2**-10,
    onnx.TensorProto.BFLOAT16: 2**-7,
}


def follow_rows(path: str, interface: Interface, axes: RowAxes) -> RowFindings:
    content, names = Path(path).read_bytes(), {name: name for name in axes.outputs}
    if content[4:8] == b"ORTM":
        return _follow_names(content, axes)
    model = onnx.load_model_from_string(content)
    del content
    opset = max((o.version for o in model.opset_import if o.domain in _STANDARD_DOMAINS), default=0)
    graph = with_rows_marked(model, axes.inputs)
    reader = _Reader(opset, has_named_rows=not misnamed_output(interface, axes))
    found = follow(axes.inputs, names, list(reader.operations(graph, {}, {})))
    shapes = shapes_of(graph)
    are_cut_right = all(shapes.get(n, [])[at : at + 1] == [ROWS] for n, at in axes.outputs.items())
    # Another input's open extent could be broadcast against the rows.
    is_open = any(open_axes(spec) for spec in interface.inputs if spec.name not in axes.inputs)
    types = {value.type.tensor_type.elem_type for value in graph.value_info}
    return found._replace(
        are_apart=found.are_apart and are_cut_right and not is_open,
        epsilon=max((_EPSILONS.get(kind, 0.0) for kind in types), default=0.0),
    )


def _follow_names(content: bytes, axes: RowAxes) -> RowFindings:
    """For the engine's own format, of which only the operators' names can be read."""
    inputs, outputs = list(axes.inputs), list(axes.outputs)
    operations = [
        Operation(name, inputs, outputs, () if name in SIZED_BY_DATA else EVERY_AXIS)._replace(
            sized_by=inputs
        )
        for name in (*DYNAMIC_QUANTISERS, *SIZED_BY_DATA)
        if name.encode() in content
    ]
    return follow(axes.inputs, {name: name for name in outputs}, operations)


class _Reader:
    def __init__(self, opset: int, has_named_rows: bool) -> None:
        """`has_named_rows` is the model's word that its outputs have the inputs' rows."""
        self._opset = opset
        self._has_named_rows = has_named_rows

    def operations(
        self,
        graph: onnx.GraphProto,
        outer_shapes: Mapping[str, Extents],
        outer_constants: Mapping[str, onnx.TensorProto],
    ) -> Iterator[Operation]:
        shapes = {**outer_shapes, **shapes_of(graph)}
        constants = {**outer_constants, **{tensor.name: tensor for tensor in graph.initializer}}
        for node in graph.node:
            operation = self._operation(node, shapes, constants)
            for attribute in node.attribute:
                if node.op_type == "Constant" and attribute.name == "value":
                    constants[node.output[0]] = attribute.t
                elif attribute.HasField("g"):
                    inputs, outputs = (
                        [v.name for v in s] for s in (attribute.g.input, attribute.g.output)
                    )
                    yield Operation(node.op_type, operation.reads, inputs, row_axes=())
                    yield from self.operations(attribute.g, shapes, constants)
                    operation = operation._replace(reads=[*operation.reads, *outputs])
            yield operation

    def _operation(
        self,
        node: onnx.NodeProto,
        shapes: Mapping[str, Extents],
        constants: Mapping[str, onnx.TensorProto],
    ) -> Operation:
        kind, writes = node.op_type, [name for name in node.output if name]
        name = f"{kind} {node.name!r}" if node.name else kind
        reads = node.input[:1] if kind == "CastLike" else list(node.input)
        if kind in _SHAPE_READERS:
            return Operation(name, (), writes, measures=reads)
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        numbers = [_numbers(constants.get(value)) if value else [] for value in reads]
        shape = shapes.get(reads[0]) if reads else None
        axes = axes_of_inputs(kind, attributes, numbers, len(shape or ()), self._opset, len(writes))
        results = [shapes.get(value) for value in writes]
        result = results[0] if results else None
        # With the right indices, a Gather along the rows gives each row its own.
        along = axes[0] if axes and kind != "Gather" else ()
        is_known = axes is not None and node.domain in _STANDARD_DOMAINS
        return Operation(
            name,
            reads,
            writes,
            EVERY_AXIS if _loses_or_crosses_rows([*map(shapes.get, reads)], result) else along,
            len(shape or ()),
            _row_axes(shape, is_sure=kind in _NEED_KNOWN_ROWS),
            attributes.get("perm") if kind == "Transpose" else None,
            result.index(ROWS) if result and ROWS in result else None,
            sized_by=self._sizing_inputs(node),
            has_known_extents=all(r is not None and None not in r for r in results),
            keeps_apart=_kept_apart(kind, reads, axes or (), shapes, results) if is_known else None,
        )

    def _sizing_inputs(self, node: onnx.NodeProto) -> Sequence[str]:
        if node.domain not in _ENGINE_DOMAINS:
            return () if self._has_named_rows else node.input
        if node.op_type in ("If", "Loop"):
            return node.input[:2]
        return node.input[FIRST_SIZING_INPUT.get(node.op_type, len(node.input)) :]


def _kept_apart(
    kind: str,
    reads: Sequence[str],
    axes: Sequence[Axes],
    shapes: Mapping[str, Extents],
    results: Sequence[Extents | None],
) -> Collection[str] | None:
    if None in map(row_axis, results):
        return None

    def is_kept(shape: Extents, along: Axes) -> bool:
        if (axis := row_axis(shape)) is None or axis in along or axis - len(shape) in along:
            return False
        return kind not in RESHAPES or _leading(shape) == _leading(results[0] or []) != 0

    padded = [*axes, *[EVERY_AXIS] * len(reads)]
    roles = zip(reads, padded, strict=False)
    return set(reads) - {name for name, along in roles if not is_kept(shapes.get(name, []), along)}


def _leading(shape: Extents) -> int:
    """The product of the extents before the rows, which a reshape must keep. 0 if it is open."""
    return int(np.prod([n if isinstance(n, int) else 0 for n in shape[: row_axis(shape)]]))


def _loses_or_crosses_rows(read: Sequence[Extents | None], result: Extents | None) -> bool:
    """Whether its result surely has no rows, or has an entry for each pair of them."""
    if result is None or not any(ROWS in (shape or ()) for shape in read):
        return False
    return result.count(ROWS) > 1 or (row_axis(result) is None and None not in result)


def _row_axes(shape: Extents | None, is_sure: bool) -> Collection[int] | None:
    """Unless it must be sure, an extent that is unknown may be the rows."""
    if shape and ROWS in shape:
        return [axis for axis, extent in enumerate(shape) if extent == ROWS]
    may_lead = shape is None or shape[:1] == [None] or row_axis(shape) == 0
    return None if may_lead and not is_sure else ()


def _numbers(tensor: onnx.TensorProto | None) -> list[int] | None:
    is_integer = tensor and tensor.data_type in (tensor.INT32, tensor.INT64)
    if not tensor or not is_integer or tensor.external_data or len(tensor.dims) > 1:
        return None
    if max(tensor.dims, default=0) > _LARGEST_SHAPE_TENSOR:
        return None
    numbers: list[int] = numpy_helper.to_array(tensor).ravel().tolist()
    return numbers
