"""The ONNX operators that have kernels. Activations are in placement/activations.py."""

from collections.abc import Callable
from typing import NamedTuple

from nnburst_shared.contract.types import Array

from ..placement.graph import OnnxGraph, OnnxNode
from ..trace import DeviceValue
from . import elementwise, layout, product, reduction, resize, window


class Operator(NamedTuple):
    trace: Callable[..., DeviceValue | Array]
    """Takes the trace, the node and its tensors. Raises ValueError for shapes that do not fit."""
    tensors: int | None = 1
    """How many inputs are on the device; None for all. The rest are read on the host."""
    supports: Callable[[OnnxNode, OnnxGraph], bool] = lambda node, graph: True
    fuses_activation: bool = False

    def tensor_inputs(self, node: OnnxNode) -> list[str]:
        return [name for name in node.inputs[: self.tensors] if name]


_CONVOLUTION = Operator(window.convolution, None, window.supports_convolution, True)
_POOL = Operator(window.pool, supports=window.supports_pool)

OPERATORS = {
    **dict.fromkeys(
        elementwise.ARITHMETIC, Operator(elementwise.arithmetic, None, fuses_activation=True)
    ),
    "BatchNormalization": Operator(
        elementwise.batch_norm, 1, elementwise.supports_batch_norm, True
    ),
    "Conv": _CONVOLUTION,
    "ConvTranspose": _CONVOLUTION,
    "AveragePool": _POOL,
    "MaxPool": _POOL,
    "Gemm": Operator(product.gemm, None, fuses_activation=True),
    "MatMul": Operator(product.matmul, None, fuses_activation=True),
    "GlobalAveragePool": Operator(reduction.global_pool),
    "GlobalMaxPool": Operator(reduction.global_pool),
    "ReduceMean": Operator(reduction.reduce_mean),
    "Softmax": Operator(reduction.softmax),
    "Resize": Operator(resize.resize, supports=resize.supports_resize),
    "Concat": Operator(layout.concat, None),
    "Flatten": Operator(layout.flatten),
    "Reshape": Operator(layout.reshape, supports=lambda node, graph: len(node.inputs) == 2),
    "Shape": Operator(layout.shape_of),
    "Squeeze": Operator(layout.squeeze),
    "Transpose": Operator(layout.transpose),
    "Unsqueeze": Operator(layout.unsqueeze),
}
