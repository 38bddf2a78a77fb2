"""Writes digits.onnx, which reads a digit drawn on 5 by 3 pixels by matching it to a font."""

from pathlib import Path

import numpy as np
import onnx
from font import GLYPHS
from onnx import TensorProto, helper, numpy_helper

weights = (2 * GLYPHS.reshape(10, 15) - 1) * 4
graph = helper.make_graph(
    [
        helper.make_node("Flatten", ["pixels"], ["flat"]),
        helper.make_node("Gemm", ["flat", "weights", "bias"], ["scores"], transB=1),
        helper.make_node("Softmax", ["scores"], ["probabilities"]),
    ],
    "digits",
    [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 5, 3])],
    [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10])],
    [
        numpy_helper.from_array(weights.astype(np.float32), "weights"),
        numpy_helper.from_array(-weights.sum(axis=1, dtype=np.float32) / 2, "bias"),
    ],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
onnx.save(model, Path(__file__).with_name("digits.onnx"))
