"""Normalisation and reduction."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..net import Tensor, with_extent

_LEAST_NORM = 1e-6


def _softmax(operator: str, x: Tensor, beta: float, axis: int) -> Tensor:
    return (x.real * beta).apply(operator, axis=x.axis(axis))


def _l2_normalise(x: Tensor, axis: int) -> Tensor:
    x = x.real
    return x / x.reduce("ReduceL2", [x.axis(axis)]).apply("Max", _LEAST_NORM)


def _local_response(
    x: Tensor, radius: int, bias: float, alpha: float, beta: float, axis: int
) -> Tensor:
    if radius < 0:
        raise ValueError(f"the radius cannot be {radius}")
    axis = x.axis(axis)
    extent, inner = x.shape[axis], int(np.prod(x.shape[axis + 1 :]))
    radius = min(radius, extent)
    width = 2 * radius + 1
    squares = (x * x).reshape(int(np.prod(x.shape[:axis])), 1, extent, inner)
    means = squares.apply(
        "AveragePool", kernel_shape=[width, 1], pads=[radius, 0, radius, 0], count_include_pad=1
    )
    return x * (means.reshape(*x.shape) * (alpha * width) + bias).apply("Pow", -beta)


def _instance_normalise(x: Tensor, gamma: float, beta: float, epsilon: float) -> Tensor:
    scales, shifts = [gamma] * x.shape[1], [beta] * x.shape[1]
    return x.apply("InstanceNormalization", scales, shifts, shape=x.shape, epsilon=epsilon)


def _reduce(operator: str, x: Tensor, axes: list[int], keep_dims: int) -> Tensor:
    axes = sorted(set(map(x.axis, np.ravel(axes).tolist())))
    if x.dtype == bool:
        reduced = x.cast(np.int32).reduce(operator, axes).cast(bool)
    else:
        reduced = x.real.reduce(operator, axes)
    if keep_dims > 0:
        return reduced
    return reduced.reshape(*(extent for axis, extent in enumerate(x.shape) if axis not in axes))


def _arg(operator: str, x: Tensor, axis: int) -> Tensor:
    axis = x.axis(axis)
    shape = with_extent(x.shape, axis)
    return x.apply(operator, shape=shape, dtype=np.int64, axis=axis, keepdims=0).cast(np.int32)


def _top_k(x: Tensor, k: int) -> list[Tensor]:
    if not 0 < k <= x.shape[-1]:
        raise ValueError(f"k must be 1 to {x.shape[-1]}, not {k}")
    # Reversed, since the later of equal values comes first here, and the earlier in ONNX.
    backward, shape = x.real.cut({x.rank - 1: slice(None, None, -1)}), (*x.shape[:-1], k)
    kinds = [(shape, backward.dtype), (shape, np.dtype(np.int64))]
    values, indices = x.net.node("TopK", [backward, x.net.indices([k])], kinds)
    return [values, x.shape[-1] - 1 - indices.cast(np.int32)]


TABLE: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    "SOFTMAX": partial(_softmax, "Softmax"),
    "LOG_SOFTMAX": partial(_softmax, "LogSoftmax"),
    "L2_NORMALIZATION": _l2_normalise,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "INSTANCE_NORMALIZATION": _instance_normalise,
    "MEAN": partial(_reduce, "ReduceMean"),
    "REDUCE_SUM": partial(_reduce, "ReduceSum"),
    "REDUCE_PROD": partial(_reduce, "ReduceProd"),
    "REDUCE_MAX": partial(_reduce, "ReduceMax"),
    "REDUCE_MIN": partial(_reduce, "ReduceMin"),
    "REDUCE_ALL": partial(_reduce, "ReduceMin"),
    "REDUCE_ANY": partial(_reduce, "ReduceMax"),
    "ARGMAX": partial(_arg, "ArgMax"),
    "ARGMIN": partial(_arg, "ArgMin"),
    "TOPK_V2": _top_k,
}
