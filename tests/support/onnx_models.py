"""Small ONNX models, built for the occasion."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

node = helper.make_node


def value(name, shape, dtype="float32"):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def graph(nodes, inputs, outputs, **constants):
    weights = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    return helper.make_graph(nodes, "test", inputs, outputs, weights)


def build(nodes, inputs, outputs, opset=21, **constants):
    opsets = [helper.make_opsetid("", opset)]
    body = graph(nodes, inputs, outputs, **constants)
    return helper.make_model(body, opset_imports=opsets, ir_version=10)


def unary(operator, shape, dtype="float32", result_shape=..., result_dtype=None, **attributes):
    result = value("y", shape if result_shape is ... else result_shape, result_dtype or dtype)
    return build(
        [node(operator, ["x"], ["y"], **attributes)], [value("x", shape, dtype)], [result], opset=25
    )


def relu(shape=(64,)):
    return unary("Relu", shape)


def add(amount, shape=("n",)):
    return build(
        [node("Add", ["x", "amount"], ["y"])],
        [value("x", shape)],
        [value("y", shape)],
        amount=np.float32(amount),
    )


def counting():
    """`range` counts up to the input n, so its shape depends on data; `twice` is a scalar."""
    return build(
        [node("Range", ["zero", "n", "one"], ["range"]), node("Add", ["n", "n"], ["twice"])],
        [value("n", [], "int64")],
        [value("range", ["count"], "int64"), value("twice", [], "int64")],
        zero=np.int64(0),
        one=np.int64(1),
    )


def looping():
    """Adds 1 to 0, n times, which takes about a microsecond each."""
    body = graph(
        [node("Identity", ["go"], ["go_on"]), node("Add", ["sum", "one"], ["more"])],
        [value("i", [], "int64"), value("go", [], "bool"), value("sum", [], "int64")],
        [value("go_on", [], "bool"), value("more", [], "int64")],
        one=np.int64(1),
    )
    return build(
        [node("Loop", ["n", "", "zero"], ["total"], body=body)],
        [value("n", [], "int64")],
        [value("total", [], "int64")],
        zero=np.int64(0),
    )


def structures():
    """Takes a sequence, a map and an optional, and gives one of each."""
    tensor = helper.make_tensor_type_proto(1, ["a", "b"])
    scalar = helper.make_tensor_type_proto(1, [])
    named, kinds = helper.make_value_info, ["é", "b"]
    sequence, optional = (
        helper.make_sequence_type_proto(tensor),
        helper.make_optional_type_proto(tensor),
    )
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(7, scalar))
    model = build(
        [
            node("Identity", ["list"], ["list2"]),
            node("Identity", ["maybe"], ["maybe2"]),
            node("DictVectorizer", ["map"], ["row"], domain="ai.onnx.ml", string_vocabulary=kinds),
            node("ZipMap", ["row"], ["maps"], domain="ai.onnx.ml", classlabels_int64s=[4, -9]),
        ],
        [
            named("list", sequence),
            named("maybe", optional),
            named("map", helper.make_map_type_proto(8, scalar)),
        ],
        [named("list2", sequence), named("maybe2", optional), named("maps", maps)],
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model


def save(model, path, **keywords):
    onnx.save(model, path, **keywords)
    return path


def in_process(source):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 3
    return onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])


def two_layers(number, width=4):
    """For an x of zeros, y is [number] * 2 * width. Each half comes from a weight of its own."""
    nodes = [
        node("Add", ["x", "first"], ["a"]),
        node("Neg", ["second"], ["folded"]),
        node("Sub", ["x", "folded"], ["b"]),
        node("Concat", ["a", "b"], ["y"], axis=1),
    ]
    ends = [value("x", ["n", width])], [value("y", ["n", 2 * width])]
    return build(nodes, *ends, **layer_weights(number, width))


def layer_weights(number, width=4):
    return dict.fromkeys(("first", "second"), np.full(width, number, np.float32))
