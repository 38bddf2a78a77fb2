"""Matrix products, and the tiled kernel that they share with convolution."""

import math
from collections.abc import Sequence

import numpy as np

from ..launch import KernelName, WorkGroups, activation_arguments
from ..placement.graph import OnnxNode
from ..trace import DeviceValue, Trace
from .geometry import broadcast_strides

# As in product.cl.
_TILE, _STEP = 64, 16
_GROUPS_PER_UNIT = 2
_LEAST_DEPTH = 4 * _STEP
_NO_BIAS = np.zeros(1, np.float32)


def multiply(
    trace: Trace,
    node: OnnxNode,
    defines: dict[str, int],
    operands: tuple[DeviceValue, DeviceValue, DeviceValue],
    sizes: tuple[int, int, int, int],
    particulars: Sequence[DeviceValue | float],
    bias: DeviceValue | None,
    bias_layout: Sequence[float],
) -> None:
    """Runs `batches` products of rows x depth and depth x columns.

    `bias_layout` is alpha, beta, and then the bias's strides as `finish` in product.cl takes them.
    """
    a, b, y = operands
    batches, rows, columns, depth = sizes
    if not y.size:
        return
    tiles = -(-rows // _TILE) * -(-columns // _TILE)
    # At batch 1 a late layer has too few tiles for a large GPU, so they split the depth too.
    wanted = _GROUPS_PER_UNIT * trace.compute_units // (tiles * batches)
    share = -(-max(1, depth) // max(1, min(wanted, depth // _LEAST_DEPTH)) // _STEP) * _STEP
    splits = max(1, -(-depth // share))
    ending = (
        bias or trace.table(_NO_BIAS),
        *(bias_layout if bias else (bias_layout[0], 0.0, 1, 0, 1, 1, 0)),
        *activation_arguments(node.activation),
    )
    target = y if splits == 1 else DeviceValue((splits, y.size))
    kernel = KernelName("product", "multiply", tuple(defines.items()))
    trace.call(
        kernel,
        WorkGroups(batches * splits * tiles),
        a,
        b,
        target,
        rows,
        columns,
        depth,
        splits,
        share,
        y.size,
        *ending,
        *particulars,
    )
    if splits > 1:
        kernel = KernelName("product", "add_splits")
        trace.call(kernel, (y.size,), target, y, splits, y.size, *ending)


def gemm(
    trace: Trace, node: OnnxNode, a: DeviceValue, b: DeviceValue, c: DeviceValue | None = None
) -> DeviceValue:
    given = node.attributes
    turns_a, turns_b = bool(given.get("transA")), bool(given.get("transB"))
    rows, depth = a.shape[::-1] if turns_a else a.shape
    other_depth, columns = b.shape[::-1] if turns_b else b.shape
    _check_depth(depth, other_depth)
    y = DeviceValue((rows, columns))
    row_stride, column_stride = broadcast_strides(c.shape, y.shape) if c else (0, 0)
    alpha, beta = given.get("alpha", 1.0), given.get("beta", 1.0)
    layout = alpha, beta, columns, row_stride, rows, columns, column_stride
    defines = {"MATRIX": 1, "A_TRANSPOSED": int(turns_a), "B_TRANSPOSED": int(turns_b)}
    starts = trace.table(np.zeros(2, np.int32))
    sizes = 1, rows, columns, depth
    multiply(trace, node, defines, (a, b, y), sizes, [starts], c if beta else None, layout)
    return y


def matmul(trace: Trace, node: OnnxNode, a: DeviceValue, b: DeviceValue) -> DeviceValue:
    *a_batch, rows, depth = a.shape if len(a.shape) != 1 else (1, *a.shape)
    *b_batch, other_depth, columns = b.shape if len(b.shape) != 1 else (*b.shape, 1)
    _check_depth(depth, other_depth)
    batch = np.broadcast_shapes(a_batch, b_batch)
    y = DeviceValue((*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ())))
    if math.prod(b_batch) == 1:  # One weight matrix: the batch is just more rows.
        rows, a_batch, b_batch = rows * math.prod(batch), [], []
    a_starts, b_starts = np.broadcast_arrays(
        np.arange(math.prod(a_batch)).reshape(a_batch) * rows * depth,
        np.arange(math.prod(b_batch)).reshape(b_batch) * depth * columns,
    )
    starts = trace.table(np.stack([a_starts.ravel(), b_starts.ravel()], 1).astype(np.int32))
    defines = {"MATRIX": 1, "A_TRANSPOSED": 0, "B_TRANSPOSED": 0}
    sizes = a_starts.size, rows, columns, depth
    multiply(trace, node, defines, (a, b, y), sizes, [starts], None, [1.0])
    return y


def _check_depth(of_a: int, of_b: int) -> None:
    if of_a != of_b:
        raise ValueError(f"the inner extents are {of_a} and {of_b}")
