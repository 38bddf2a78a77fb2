"""Resize, one axis at a time: each output element blends two inputs, which a table names."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from nnburst_shared.contract.types import Array, PrepareOptions

from ...onnx_runtime.session import create_partial_session
from ..launch import KernelName
from ..placement.graph import OnnxGraph, OnnxNode
from ..trace import DeviceValue, Trace
from .geometry import axis_in, split_at

_SAMPLING = ("mode", "nearest_mode", "coordinate_transformation_mode")


def supports_resize(node: OnnxNode, graph: OnnxGraph) -> bool:
    given = node.attributes
    # Scales that the device computes would have to come back to the host in mid-run.
    floats = [name for name in node.inputs[1:3] if name]
    return (
        graph.opset >= 11
        and all(graph.is_constant(name) or name in graph.inputs for name in floats)
        and given.get("mode", "nearest") in ("nearest", "linear")
        and given.get("coordinate_transformation_mode") != "tf_crop_and_resize"
        and given.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        and not given.get("antialias")
    )


def resize(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    axes = [axis_in(a, len(x.shape)) for a in node.attributes.get("axes", range(len(x.shape)))]
    old = np.array([x.shape[axis] for axis in axes], np.float32)
    by_scale = bool(node.input(2)) and trace.on_host[node.input(2)].size > 0
    given = trace.on_host[node.input(2 if by_scale else 3)].ravel()
    if len(given) != len(axes) or (given < 0).any() or (not by_scale and given[old == 0].any()):
        raise ValueError(f"it cannot be resized by {given.tolist()}")
    extents = (old * given).astype(np.int64) if by_scale else given
    if tuple(extents) == tuple(old):
        return x
    for axis, request, new in zip(axes, given, extents.tolist(), strict=True):
        if request != (1 if by_scale else x.shape[axis]):
            x = _resize_axis(trace, node, x, axis, request, new)
    return x


def _resize_axis(
    trace: Trace, node: OnnxNode, x: DeviceValue, axis: int, request: Array, new: int
) -> DeviceValue:
    y = DeviceValue((*x.shape[:axis], new, *x.shape[axis + 1 :]))
    if y.size:
        _, old, inner = split_at(x.shape, axis, axis + 1)
        sources = _sources(node, trace.opset, old, request)
        below = np.clip(sources.astype(np.int32), 0, old - 1)
        tables = trace.table(below), trace.table((sources - below).astype(np.float32))
        kernel = KernelName("elementwise", "blend")
        trace.call(kernel, (y.size,), x, y, *tables, y.size, old, new, inner)
    return y


def _sources(node: OnnxNode, opset: int, extent: int, request: Array) -> Array:
    """Where each output position reads, found by having the engine resize the positions themselves.

    A nearest neighbour depends on the last bit, and the engine's versions break ties differently.
    """
    names = (
        ["x", "none", "request"] if request.dtype.kind == "f" else ["x", "none", "none", "request"]
    )
    constants = {
        "x": np.arange(extent, dtype=np.float32)[None],
        "none": np.empty(0, np.float32),
        # Two rows, since the engine skips a resize that changes no extent.
        "request": np.array([2, request], request.dtype),
    }
    sampling = {name: node.attributes[name] for name in _SAMPLING if name in node.attributes}
    graph = helper.make_graph(
        [helper.make_node("Resize", names, ["y"], **sampling)],
        "sources",
        [],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    session = create_partial_session(model.SerializeToString(), PrepareOptions(threads=1))
    sources: Array = session.run(None, {})[0][0]
    return sources
