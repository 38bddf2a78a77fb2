"""Matrix products."""

from collections.abc import Callable

import numpy as np

from ..net import FLOAT, Tensor


def _fully_connected(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    units, depth = weights.shape
    bias.expect("bias", units)
    rows = x.reshape(x.size // max(1, depth), depth)
    shape = rows.shape[0], units
    if not (x.codes and weights.codes):
        return rows.apply("Gemm", weights, bias, shape=shape, transB=1)
    zero_points = x.codes.zero_point, weights.codes.zero_point
    sums = rows.apply(
        "MatMulInteger", weights.transpose(1, 0), *zero_points, shape=shape, dtype=np.int32
    )
    scaled: Tensor = (sums + bias).cast(FLOAT) * (x.codes.scale * weights.codes.scale)
    return scaled


def _batch_matmul(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    if a.rank < 2 or a.rank != b.rank or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"{a.shape} and {b.shape} are no equal batches of matrices")
    swapped = (*range(a.rank - 2), a.rank - 1, a.rank - 2)
    a = a.transpose(*swapped) if transpose_a else a
    b = b.transpose(*swapped) if transpose_b else b
    return a.real @ b.real


TABLE: dict[str, Callable[..., Tensor]] = {
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
}
