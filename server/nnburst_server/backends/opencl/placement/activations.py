"""Which ONNX nodes are activations, and whether a device takes them."""

import math

import numpy as np

from nnburst_shared.contract.errors import InvalidArgumentError

from ....contexts import Context
from ....contexts.activations import Activation, Function
from ....tensors import TensorInfo
from .graph import OnnxGraph, OnnxNode

_PLAIN = {
    "Abs": Activation(Function.ABS),
    "HardSwish": Activation(Function.HARD_SWISH),
    "Identity": Activation(Function.IDENTITY),
    "Neg": Activation(Function.LINEAR, -1, -0.0),
    "Relu": Activation(Function.RELU),
    "Sigmoid": Activation(Function.LOGISTIC),
    "Softplus": Activation(Function.SOFT_RELU),
    "Sqrt": Activation(Function.SQRT),
    "Tanh": Activation(Function.TANH, 1, 1),
}


def activation_of(node: OnnxNode, graph: OnnxGraph) -> Activation | None:
    """The function that a node applies to its first input, if that is all it does."""
    given = node.attributes
    match node.operator:
        case "LeakyRelu":
            return Activation(Function.LEAKY_RELU, given.get("alpha", 0.01))
        case "Elu":
            return Activation(Function.ELU, given.get("alpha", 1.0))
        case "Swish":
            return Activation(Function.SWISH, given.get("alpha", 1.0))
        case "HardSigmoid":
            return Activation(
                Function.HARD_SIGMOID, given.get("alpha", 0.2), given.get("beta", 0.5)
            )
        case "Gelu" if given.get("approximate", "none") == "none":
            return Activation(Function.GELU)
        case "Mul" if node.inputs[0] == node.inputs[1]:
            return Activation(Function.SQUARE)
        case "Clip" if all(graph.is_constant(name) for name in node.inputs[1:] if name):
            low = _bound(node.input(1), graph, given.get("min", -math.inf))
            high = _bound(node.input(2), graph, given.get("max", math.inf))
            function = Function.LU_BOUNDED_RELU if low else Function.BOUNDED_RELU
            return Activation(function, high, low)
    return _PLAIN.get(node.operator)


def takes_activation(context: Context, node: OnnxNode, graph: OnnxGraph) -> bool:
    dtype = graph.dtype(node.input(0))
    if dtype is None or dtype.kind != "f" or not (activation := activation_of(node, graph)):
        return False
    info = TensorInfo(dtype, ())
    try:
        context.create_activation(info, info, activation, validate_only=True)
    except InvalidArgumentError:
        return False
    return True


def _bound(name: str, graph: OnnxGraph, default: float) -> float:
    return float(np.ravel(graph.array(name))[0]) if name else default
