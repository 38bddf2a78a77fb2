"""Operators that move data, or only rename it."""

import math

import numpy as np

from nnburst_shared.contract.types import Array

from ..placement.graph import OnnxNode
from ..trace import DeviceValue, Trace
from . import elementwise
from .geometry import axes_of, axis_in, strides_of


def shape_of(trace: Trace, node: OnnxNode, x: DeviceValue) -> Array:
    start, end = node.attributes.get("start", 0), node.attributes.get("end")
    return np.array(x.shape[start:end], np.int64)


def reshape(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    asked = trace.on_host[node.inputs[1]].ravel().tolist()
    keeps_zero = node.attributes.get("allowzero")
    shape = [n if n or keeps_zero else x.shape[axis] for axis, n in enumerate(asked)]
    if shape.count(-1) == 1:
        # An extent of 0 that is merely carried over says nothing about the open one.
        rest = [n for n in shape if n not in (-1, 0)]
        whole = [n for n in x.shape if n] if 0 in shape else x.shape
        shape[shape.index(-1)] = math.prod(whole) // math.prod(rest)
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise ValueError(f"it has not the size of {tuple(asked)}")
    return x.view(tuple(shape))


def flatten(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    axis = node.attributes.get("axis", 1)
    if abs(axis) > len(x.shape):
        raise ValueError(f"there is no axis {axis}")
    return x.view((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    ones = {axis for axis, extent in enumerate(x.shape) if extent == 1}
    axes = {axis_in(axis, len(x.shape)) for axis in axes_of(trace, node)} or ones
    if not axes <= ones:
        raise ValueError(f"the axes {sorted(axes - ones)} are not of extent 1")
    return x.view(tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes))


def unsqueeze(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    given, shape = axes_of(trace, node), list(x.shape)
    axes = {axis_in(axis, len(shape) + len(given)) for axis in given}
    if len(axes) != len(given):
        raise ValueError("an axis is given twice")
    for axis in sorted(axes):
        shape.insert(axis, 1)
    return x.view(tuple(shape))


def transpose(trace: Trace, node: OnnxNode, x: DeviceValue) -> DeviceValue:
    order = node.attributes.get("perm", range(len(x.shape))[::-1])
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{order} is no order of its axes")
    y = DeviceValue(tuple(x.shape[axis] for axis in order))
    strides = tuple(strides_of(x.shape)[axis] for axis in order)
    elementwise.copy(trace, y.shape, x, strides, y, strides_of(y.shape))
    return y


def concat(trace: Trace, node: OnnxNode, *given: DeviceValue) -> DeviceValue:
    parts = [part for part in given if part.size] or given
    first = parts[0].shape
    axis = axis_in(node.attributes["axis"], len(first))
    others = {(len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    if len(others) > 1:
        raise ValueError(f"they differ in more than axis {axis}")
    y = DeviceValue((*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :]))
    strides, is_contiguous, offset = strides_of(y.shape), math.prod(first[:axis]) == 1, 0
    for part in parts if y.size else ():
        if is_contiguous and part.is_movable and part.root is not y:
            part.root.offset = offset
            part.root.parent = y  # Its producer writes straight into the result.
        else:
            rest = DeviceValue((y.size - offset,), y, offset)
            elementwise.copy(trace, part.shape, part, strides_of(part.shape), rest, strides)
        offset += part.shape[axis] * strides[axis]
    return y
