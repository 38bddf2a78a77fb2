"""Finds which extents of an ONNX graph's values are the rows. No I/O.

Shapes are inferred for two numbers of rows, since inference does no arithmetic on names.
"""

from collections.abc import Iterator, Mapping

import onnx
import onnx.inliner

ROWS, BLOCKS = "\0rows", "\0blocks"  # No model's own names.
"""BLOCKS is a multiple of the rows."""
_FEWER, _MORE = 1009, 1013

Extents = list[int | str | None]
"""None is an extent of which nothing is known."""


def with_rows_marked(model: onnx.ModelProto, row_axes: Mapping[str, int]) -> onnx.GraphProto:
    """It takes `model` apart."""
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1:  # Inference would copy all the weights twice.
            tensor.ClearField("raw_data")
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    # What the file declares of these has its own names for the rows, and may be false.
    del model.graph.value_info[:], model.graph.output[:]
    graph, other = (_inferred(model, row_axes, rows) for rows in (_FEWER, _MORE))
    for ours, theirs in zip(_graphs(graph), _graphs(other), strict=True):
        twins = {value.name: value.type.tensor_type.shape.dim for value in _values(theirs)}
        for value in _values(ours):
            twin = twins.get(value.name, ())
            for axis, extent in enumerate(value.type.tensor_type.shape.dim):
                _mark(extent, twin[axis].dim_value if axis < len(twin) else -1)
    return graph


def shapes_of(graph: onnx.GraphProto) -> dict[str, Extents]:
    shapes: dict[str, Extents] = {tensor.name: [*tensor.dims] for tensor in graph.initializer}
    for value in _values(graph):
        if value.type.tensor_type.HasField("shape"):
            shapes[value.name] = list(map(_extent, value.type.tensor_type.shape.dim))
    return shapes


def row_axis(shape: Extents | None) -> int | None:
    """None unless just one extent is the rows, or a multiple of them."""
    axes = [axis for axis, extent in enumerate(shape or ()) if extent in (ROWS, BLOCKS)]
    return axes[0] if len(axes) == 1 else None


def _inferred(model: onnx.ModelProto, row_axes: Mapping[str, int], rows: int) -> onnx.GraphProto:
    for value in model.graph.input:
        if (axis := row_axes.get(value.name)) is not None:
            for extent in value.type.tensor_type.shape.dim[axis : axis + 1]:
                extent.dim_value = rows
    return onnx.shape_inference.infer_shapes(model, data_prop=True).graph


def _mark(extent: onnx.TensorShapeProto.Dimension, with_more_rows: int) -> None:
    if not extent.HasField("dim_value") or extent.dim_value == with_more_rows:
        return
    if extent.dim_value * _MORE == with_more_rows * _FEWER:
        extent.dim_param = ROWS if extent.dim_value == _FEWER else BLOCKS
    else:
        extent.Clear()


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _values(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [*graph.input, *graph.value_info, *graph.output]


def _extent(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value
    return None if dimension.dim_param.startswith("unk__") else dimension.dim_param or None
