"""Small ONNX models with state, and with rows of different lengths."""

import numpy as np

from .onnx_models import build, graph, node, value


def running_sum(shape=("batch", 3), state_shape=None, result_shape=None):
    """y = total + x, which is also the next total."""
    return build(
        [node("Add", ["total", "x"], ["next_total"]), node("Identity", ["next_total"], ["y"])],
        [value("x", shape), value("total", state_shape or shape)],
        [value("y", shape), value("next_total", result_shape or state_shape or shape)],
    )


def seeded_noise():
    """y = x + w + the next number of a seeded series."""
    nodes = [node("RandomUniformLike", ["x"], ["noise"], seed=3.0)]
    nodes.append(node("Sum", ["x", "w", "noise"], ["y"]))
    return build(nodes, [value("x", [1])], [value("y", [1])], w=np.float32([0]))


def history():
    """Two layers of a cache that grows by each x. y is the sum of all that the second holds."""
    past, present = ("batch", "past"), ("batch", "past + new")
    return build(
        [
            node("Neg", ["x"], ["negated"]),
            node("Concat", ["past.0", "negated"], ["present.0"], axis=1),
            node("Concat", ["past.1", "x"], ["present.1"], axis=1),
            node("ReduceSum", ["present.1", "axes"], ["y"], keepdims=0),
        ],
        [value("x", ("batch", "new")), value("past.0", past), value("past.1", past)],
        [value("y", ("batch",)), value("present.0", present), value("present.1", present)],
        axes=[1],
    )


def slow_counter():
    """y counts the calls, each of which first loops x times. A negative x fails."""
    body = graph(
        [node("Identity", ["go"], ["go_on"]), node("Identity", ["carried"], ["same"])],
        [value("i", [], "int64"), value("go", [], "bool"), value("carried", [], "int64")],
        [value("go_on", [], "bool"), value("same", [], "int64")],
    )
    return build(
        [
            node("Loop", ["x", "", "count"], ["looped"], body=body),
            node("Min", ["x", "zero"], ["index"]),
            node("Mul", ["index", "nine"], ["far"]),
            node("Gather", ["ones", "far"], ["one"]),
            node("Add", ["looped", "one"], ["next_count"]),
            node("Identity", ["next_count"], ["y"]),
        ],
        [value("x", [], "int64"), value("count", [], "int64")],
        [value("y", [], "int64"), value("next_count", [], "int64")],
        zero=np.int64(0),
        nine=np.int64(9),
        ones=np.ones(1, np.int64),
    )


def masked(result_shape=("batch", "length")):
    """`y` doubles each element, and `mean` averages those that `mask` marks."""
    rows = "batch", "length"
    return build(
        [
            node("Add", ["x", "x"], ["y"]),
            node("Mul", ["x", "mask"], ["kept"]),
            node("ReduceSum", ["kept", "axes"], ["sum"], keepdims=0),
            node("ReduceSum", ["mask", "axes"], ["count"], keepdims=0),
            node("Div", ["sum", "count"], ["mean"]),
        ],
        [value("x", rows), value("mask", rows)],
        [value("y", result_shape), value("mean", ("batch",))],
        axes=[1],
    )
