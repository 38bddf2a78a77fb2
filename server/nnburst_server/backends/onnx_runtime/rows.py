"""An ONNX graph, for the search for operators that mix rows."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from ..rows import EVERY_AXIS, Operation, first_mixing

_ROWS = "\0rows"  # No model's own name.
# Each takes one scale from the least and the largest element of a whole tensor.
_DYNAMIC_QUANTISERS = "DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"
_DEFAULT_AXIS = {
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"), -1),
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "GatherElements", "Split"), 0),
}
_TRAILING_AXES = "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"
_SHAPE_READERS = "Shape", "Size"
_LARGEST_SHAPE_TENSOR = 64

_Extents = list[int | str | None]
"""None is an extent of which nothing is known."""


def row_mixing(path: str, row_axes: Mapping[str, int]) -> str:
    content = Path(path).read_bytes()
    if content[4:8] == b"ORTM":  # The engine's own format, of which only the names can be read.
        names = [name for name in _DYNAMIC_QUANTISERS if name.encode() in content]
        return first_mixing({0: 0}, (Operation(name, [0], [], EVERY_AXIS) for name in names))
    model = onnx.load_model_from_string(content)
    del content
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1:  # Inference would copy all the weights twice.
            tensor.ClearField("raw_data")
    for value in model.graph.input:
        if (axis := row_axes.get(value.name)) is not None:
            for extent in value.type.tensor_type.shape.dim[axis : axis + 1]:
                extent.dim_param = _ROWS
    # What the file declares of these has its own names for the rows.
    del model.graph.value_info[:], model.graph.output[:]
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    return first_mixing(row_axes, _operations(graph, {}, {}, opset))


def _operations(
    graph: onnx.GraphProto,
    outer_shapes: Mapping[str, _Extents],
    outer_constants: Mapping[str, onnx.TensorProto],
    opset: int,
) -> Iterator[Operation]:
    shapes = dict(outer_shapes)
    shapes.update((tensor.name, [*tensor.dims]) for tensor in graph.initializer)
    for value in *graph.input, *graph.value_info, *graph.output:
        if value.type.tensor_type.HasField("shape"):
            shapes[value.name] = list(map(_extent, value.type.tensor_type.shape.dim))
    constants = {**outer_constants, **{tensor.name: tensor for tensor in graph.initializer}}
    for node in graph.node:
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            constants[node.output[0]] = attributes["value"]
        reads = [] if node.op_type in _SHAPE_READERS else list(node.input)
        for body in attributes.values():
            if isinstance(body, onnx.GraphProto):
                yield Operation(node.op_type, reads, [v.name for v in body.input], row_axes=())
                yield from _operations(body, shapes, constants, opset)
                reads += (value.name for value in body.output)
        known = [_numbers(constants.get(name)) for name in (*node.input, "", "", "", "", "")]
        shape = shapes.get(reads[0]) if reads else None
        along = _along(node, attributes, known, len(shape or ()), opset)
        result = shapes.get(node.output[0], []) if node.output else []
        yield Operation(
            f"{node.op_type} {node.name!r}" if node.name else node.op_type,
            reads,
            node.output,
            EVERY_AXIS if _loses_or_crosses_rows(node, reads, shapes) else along,
            len(shape or ()),
            _row_axes(
                shape, is_sure=node.op_type in ("Concat", "GatherElements", "Slice", "Split")
            ),
            attributes.get("perm") if node.op_type == "Transpose" else None,
            result.index(_ROWS) if _ROWS in result else None,
        )


def _along(
    node: onnx.NodeProto,
    attributes: Mapping[str, Any],
    known: list[list[int] | None],
    rank: int,
    opset: int,
) -> Collection[int]:
    """`known` has the numbers in each input that is a small constant."""
    name = node.op_type
    is_training = name == "BatchNormalization" and len(node.output) > 1
    if name in _DYNAMIC_QUANTISERS or is_training or name == "Unique":
        return EVERY_AXIS
    if name.startswith("Reduce"):
        axes = attributes.get("axes") or known[1]
        is_computed = known[1] is None and any(node.input[1:])
        return axes or (() if is_computed or attributes.get("noop_with_empty_axes") else EVERY_AXIS)
    if name in _TRAILING_AXES or (name.endswith("max") and opset < 13):
        first = attributes.get("axis", -1 if name in _TRAILING_AXES else 1)
        return range(first, 0 if first < 0 else max(rank, first + 1))
    if name in _DEFAULT_AXIS:
        return [attributes.get("axis", _DEFAULT_AXIS[name])]
    match name:
        case "CumSum" | "CumProd":
            return known[1] or ()
        case "MeanVarianceNormalization":
            axes = attributes.get("axes", [0, 2, 3])
            return list(axes)
        case "GRU" | "LSTM" | "RNN":
            return [attributes.get("layout", 0)]
        case "ReverseSequence":
            return [attributes.get("time_axis", 0)]
        case "Trilu":
            return [-2, -1]
        case "Slice" if (starts := known[1]) and (ends := known[2]):
            axes, steps = known[3] or range(len(starts)), known[4] or [1] * len(starts)
            cuts = zip(axes, starts, ends, steps, strict=False)
            return [
                axis for axis, start, end, step in cuts if start or end < 2**31 - 1 or step != 1
            ]
    return ()


def _loses_or_crosses_rows(
    node: onnx.NodeProto, reads: list[str], shapes: Mapping[str, _Extents]
) -> bool:
    """Whether its result surely has no rows, or has an entry for each pair of them."""
    if not any(_ROWS in shapes.get(name, ()) for name in reads):
        return False
    result = shapes.get(node.output[0]) if node.output else None
    if result is None or node.op_type == "CastLike":
        return False
    return result.count(_ROWS) > 1 or (_ROWS not in result and None not in result)


def _row_axes(shape: _Extents | None, is_sure: bool) -> Collection[int] | None:
    """Unless it must be sure, an extent that is unknown may be the rows."""
    if shape and _ROWS in shape:
        return [axis for axis, extent in enumerate(shape) if extent == _ROWS]
    return None if not is_sure and (shape is None or shape[:1] == [None]) else ()


def _extent(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value
    return None if dimension.dim_param.startswith("unk__") else dimension.dim_param or None


def _numbers(tensor: onnx.TensorProto | None) -> list[int] | None:
    is_integer = tensor and tensor.data_type in (tensor.INT32, tensor.INT64)
    if not tensor or not is_integer or tensor.external_data or len(tensor.dims) > 1:
        return None
    if max(tensor.dims, default=0) > _LARGEST_SHAPE_TENSOR:
        return None
    numbers: list[int] = numpy_helper.to_array(tensor).ravel().tolist()
    return numbers
