"""Operators that look along whole axes."""

from ..launch import KernelName, WorkGroups
from ..placement.graph import OnnxNode
from ..trace import DeviceValue, Trace
from .geometry import axes_of, axis_in, split_at


def global_pool(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    if len(x.shape) < 3:
        raise ValueError("it needs a batch, channels and at least one more axis")
    function = "reduce_max" if node.operator == "GlobalMaxPool" else "reduce_mean"
    return _reduce(trace, function, x, 2, len(x.shape))


def reduce_mean(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    rank = len(x.shape)
    axes = {axis_in(axis, rank) for axis in axes_of(trace, node)}
    if not axes and not node.attributes.get("noop_with_empty_axes"):
        axes = set(range(rank))
    for start in sorted(axis for axis in axes if axis - 1 not in axes):
        stop = min(set(range(start, rank + 1)) - axes)
        x = _reduce(trace, "reduce_mean", x, start, stop)
    if node.attributes.get("keepdims", 1):
        return x
    return x.view(tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes))


def softmax(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    takes_the_rest = trace.opset < 13
    axis = axis_in(node.attributes.get("axis", 1 if takes_the_rest else -1), len(x.shape))
    y = DeviceValue(x.shape)
    _call(trace, "softmax", x, y, axis, len(x.shape) if takes_the_rest else axis + 1)
    return y


def _reduce(trace: Trace, function: str, x: DeviceValue, start: int, stop: int) -> DeviceValue:
    y = DeviceValue((*x.shape[:start], *[1] * (stop - start), *x.shape[stop:]))
    _call(trace, function, x, y, start, stop)
    return y


def _call(
    trace: Trace, function: str, x: DeviceValue, y: DeviceValue, start: int, stop: int
) -> None:
    outer, length, inner = split_at(x.shape, start, stop)
    trace.call(KernelName("reduction", function), WorkGroups(outer * inner), x, y, length, inner)
