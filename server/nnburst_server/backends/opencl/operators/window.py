"""Convolution and pooling, over one or two axes."""

from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract.types import Shape

from ..launch import KernelName, activation_arguments
from ..placement.graph import OnnxGraph, OnnxNode
from ..trace import DeviceValue, Trace
from . import product

# With fewer filters in a group, most of a tile would be idle.
_FEWEST_FILTERS_FOR_TILES = 8


class _Axis(NamedTuple):
    """The defaults are the extra axis that turns a line into a plane."""

    extent: int = 1
    result: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0


def supports_convolution(node: OnnxNode, graph: OnnxGraph) -> bool:
    weights = graph.types[node.inputs[1]].tensor_type.shape.dim
    rank = len(node.attributes.get("kernel_shape", weights[2:]))
    return rank in (1, 2) and "output_shape" not in node.attributes


def supports_pool(node: OnnxNode, graph: OnnxGraph) -> bool:
    given = node.attributes
    # With automatic padding, engines disagree on what dilation and ceil_mode do.
    is_plain = not given.get("ceil_mode") and max(given.get("dilations", [1])) == 1
    return len(given["kernel_shape"]) in (1, 2) and (
        is_plain or given.get("auto_pad", "NOTSET") == "NOTSET"
    )


def convolution(
    trace: Trace, node: OnnxNode, x: DeviceValue, w: DeviceValue, bias: DeviceValue | None = None
) -> DeviceValue:
    is_transposed, groups = node.operator == "ConvTranspose", node.attributes.get("group", 1)
    batch, channels = x.shape[:2]
    filters = w.shape[1] * groups if is_transposed else w.shape[0]
    expected = w.shape[0] if is_transposed else w.shape[1] * groups
    if channels != expected or filters % groups or channels % groups:
        raise ValueError(f"the channels and filters do not make {groups} equal groups")
    if bias and bias.shape != (filters,):
        raise ValueError(f"the bias is not of shape ({filters},)")
    rows, columns = axes = _axes(node.attributes, x.shape[2:], w.shape[2:], is_transposed)
    y = _result(x, filters, axes)
    geometry = (*_geometry(axes), channels // groups, filters // groups, groups)
    defines = {
        "KERNEL_H": rows.kernel,
        "KERNEL_W": columns.kernel,
        "TRANSPOSED": int(is_transposed),
    }
    if filters // groups < _FEWEST_FILTERS_FOR_TILES:
        kernel = KernelName("window", "convolve", tuple(defines.items()))
        ending = (
            bias or trace.table(np.zeros(filters, np.float32)),
            *activation_arguments(node.activation),
        )
        trace.call(kernel, (y.size,), x, w, y, y.size, *ending, *geometry)
    else:
        pixels = rows.result * columns.result
        depth = channels // groups * rows.kernel * columns.kernel
        sizes = groups, filters // groups, batch * pixels, depth
        layout = 1.0, 1.0, pixels, 1, filters, 1, 0
        product.multiply(trace, node, defines, (w, x, y), sizes, geometry, bias, layout)
    return y


def pool(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    given = node.attributes
    rows, columns = axes = _axes(given, x.shape[2:], given["kernel_shape"], False)
    y = _result(x, x.shape[1], axes)
    kernel = KernelName("window", "pool", (("IS_MAX", int(node.operator == "MaxPool")),))
    particulars = rows.kernel, columns.kernel, rows.after, columns.after
    counts_padding = given.get("count_include_pad", 0)
    trace.call(kernel, (y.size,), x, y, y.size, *particulars, counts_padding, *_geometry(axes))
    return y


def _result(x: DeviceValue, channels: int, axes: tuple[_Axis, _Axis]) -> DeviceValue:
    return DeviceValue((x.shape[0], channels, *(axis.result for axis in axes[2 - len(x.shape) :])))


def _geometry(axes: tuple[_Axis, _Axis]) -> list[int]:
    """As WINDOW in common.cl takes it."""
    return [n for a in axes for n in (a.extent, a.result, a.stride, a.dilation, a.before)]


def _axes(
    given: dict[str, Any], extents: Shape, kernel: Shape, is_transposed: bool
) -> tuple[_Axis, _Axis]:
    rank = len(kernel)
    if len(extents) != rank or rank not in (1, 2):
        raise ValueError(f"the kernel has {rank} axes")
    padding, axes = given.get("auto_pad", "NOTSET"), []
    for index, (extent, size) in enumerate(zip(extents, kernel, strict=True)):
        stride, dilation = (given.get(name, [1, 1])[index] for name in ("strides", "dilations"))
        before, after = given.get("pads", [0] * 2 * rank)[index::rank]
        reach = dilation * (size - 1) + 1
        extra = given.get("output_padding", [0, 0])[index]
        if padding.startswith("SAME"):
            covered = -(-extent // stride) * stride
            total = reach + extra - stride if is_transposed else covered - stride + reach - extent
            less, more = max(0, total) // 2, -(-max(0, total) // 2)
            before, after = (less, more) if padding == "SAME_UPPER" else (more, less)
        if is_transposed:
            result = (extent - 1) * stride + reach + extra - before - after
        else:
            room = extent + before + after - reach
            result = room // stride + 1
            # A last, partial window counts unless it would start in the padding.
            if given.get("ceil_mode") and room % stride and result * stride < extent + before:
                result += 1
        if result <= 0:
            raise ValueError("the input is smaller than the kernel")
        axes.append(_Axis(extent, result, size, stride, dilation, before, after))
    return (axes[0] if rank == 2 else _Axis()), axes[-1]
