"""Broadcasting arithmetic, and strided copies."""

import math
from collections.abc import Callable

import numpy as np

from nnburst_shared.contract.types import Array, Shape

from ....contexts.activations import Activation
from ..launch import KernelName, activation_arguments
from ..placement.graph import OnnxGraph, OnnxNode
from ..trace import DeviceValue, Trace
from .geometry import broadcast_strides, strides_of

# The codes of elementwise.cl.
_COPY = 0
ARITHMETIC = {"Add": 1, "Sum": 1, "Sub": 2, "Mul": 3, "Div": 4, "Max": 5, "Min": 6, "PRelu": 7}
_NO_ACTIVATION = Activation()


def arithmetic(
    trace: Trace, node: OnnxNode, result: DeviceValue, *others: DeviceValue
) -> DeviceValue:
    if not others:
        return _combine(trace, _COPY, result, result, node.activation)
    for count, other in enumerate(others, start=1):
        activation = node.activation if count == len(others) else _NO_ACTIVATION
        result = _combine(trace, ARITHMETIC[node.operator], result, other, activation)
    return result


def supports_batch_norm(node: OnnxNode, graph: OnnxGraph) -> bool:
    is_per_channel = node.attributes.get("spatial", 1) and not node.attributes.get("training_mode")
    return bool(is_per_channel) and all(map(graph.is_constant, node.inputs[1:]))


def batch_norm_terms(node: OnnxNode, array: Callable[[str], Array]) -> tuple[Array, Array]:
    """The scale and the shift of each channel."""
    weight, bias, mean, variance = (array(name).astype(np.float64) for name in node.inputs[1:])
    scale = weight / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return scale.astype(np.float32), (bias - mean * scale).astype(np.float32)


def batch_norm(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    shape = (x.shape[1], *[1] * (len(x.shape) - 2)) if len(x.shape) > 1 else (1,)
    terms = batch_norm_terms(node, trace.on_host.__getitem__)
    scale, shift = (trace.table(term.reshape(shape)) for term in terms)
    scaled = _combine(trace, ARITHMETIC["Mul"], x, scale, _NO_ACTIVATION)
    return _combine(trace, ARITHMETIC["Add"], scaled, shift, node.activation)


def copied(trace: Trace, x: DeviceValue) -> DeviceValue:
    return _combine(trace, _COPY, x, x, _NO_ACTIVATION)


def copy(
    trace: Trace, shape: Shape, x: DeviceValue, x_strides: Shape, y: DeviceValue, y_strides: Shape
) -> None:
    _call(trace, _COPY, shape, (x, x, y), (x_strides, x_strides, y_strides), _NO_ACTIVATION)


def _combine(
    trace: Trace, code: int, a: DeviceValue, b: DeviceValue, activation: Activation
) -> DeviceValue:
    y = DeviceValue(np.broadcast_shapes(a.shape, b.shape))
    strides = (*(broadcast_strides(x.shape, y.shape) for x in (a, b)), strides_of(y.shape))
    _call(trace, code, y.shape, (a, b, y), strides, activation)
    return y


def _call(
    trace: Trace,
    code: int,
    shape: Shape,
    tensors: tuple[DeviceValue, DeviceValue, DeviceValue],
    strides: tuple[Shape, ...],
    activation: Activation,
) -> None:
    # Innermost first, with neighbours merged where all three run on, since each costs a division.
    axes: list[list[int]] = []
    for extent, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= extent
        elif extent != 1:
            axes.append([extent, *steps])
    if count := math.prod(shape):
        table = trace.table(np.array(axes or [[1, 0, 0, 0]], np.int32))
        arguments = *tensors, table, table.shape[0], count, code, *activation_arguments(activation)
        trace.call(KernelName("elementwise", "combine"), (count,), *arguments)
