"""Pooling, resizing, and trading space for depth or batch."""

from collections.abc import Callable
from functools import partial

import numpy as np

from nnburst_shared.contract import limits
from nnburst_shared.contract.types import Shape

from ..net import Tensor
from ..window import Window
from .movement import pad


def _pool(operator: str, x: Tensor, filter_h: int, filter_w: int, **geometry: int) -> Tensor:
    size = filter_h, filter_w
    image, attributes = Window.of(size, **geometry).slide(x.shape[2:])
    if any(padding >= size[at % 2] for at, padding in enumerate(attributes["pads"])):
        raise ValueError(f"the padding must be smaller than the window of {size}")
    if size == x.shape[2:] and not any(attributes["pads"]) and not x.codes:
        operator, attributes = f"Global{operator}", {}
    return x.move(operator, shape=(*x.shape[:2], *image), **attributes)


def _resized(
    x: Tensor, height: float, width: float, align_corners: bool, half_pixel: bool
) -> Shape:
    if align_corners and half_pixel:
        raise ValueError("align_corners and half_pixel exclude each other")
    image = np.array([height, width])
    if isinstance(height, float):
        image = np.floor(np.array(x.shape[2:], np.float32) * image.astype(np.float32))
    if not all(1 <= extent <= limits.GRAPH_TENSOR_ELEMENTS >> 8 for extent in image):
        raise ValueError(f"an image cannot be resized to {tuple(image.tolist())}")
    return (*x.shape[:2], *map(int, image))


def _resize(x: Tensor, shape: Shape, **attributes: str) -> Tensor:
    unused = x.net.constant([], np.float32)
    return x.move("Resize", unused, unused, x.net.indices(shape), shape=shape, **attributes)


def _bilinear(
    x: Tensor, width: float, height: float, align_corners: bool, half_pixel: bool
) -> Tensor:
    shape = _resized(x, height, width, align_corners, half_pixel)
    mode = "align_corners" if align_corners else "half_pixel" if half_pixel else "asymmetric"
    return _resize(x.real, shape, mode="linear", coordinate_transformation_mode=mode)


def _nearest(
    x: Tensor, width: float, height: float, align_corners: bool, half_pixel: bool
) -> Tensor:
    shape = _resized(x, height, width, align_corners, half_pixel)
    if not align_corners and not any(shape[axis] % max(1, x.shape[axis]) for axis in (2, 3)):
        return _resize(x, shape, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    # At other ratios the engine's Resize rounds otherwise where a sample falls on a pixel's edge.
    for axis in 2, 3:
        old, new = x.shape[axis], shape[axis]
        inset = int(align_corners and new > 1)
        ratio = np.float32(old - inset) / np.float32(new - inset)
        positions = (np.arange(new, dtype=np.float32) + half_pixel / 2) * ratio
        picks = np.minimum(np.floor(positions.astype(np.float64) + align_corners / 2), old - 1)
        x = x.gather(x.net.indices(picks), axis)
    return x


def _per_block(extent: int, block: int) -> int:
    if block < 1 or extent % block:
        raise ValueError(f"an extent of {extent} is no whole number of blocks of {block}")
    return extent // block


def _depth_to_space(x: Tensor, block: int) -> Tensor:
    n, c, h, w = x.shape
    c = _per_block(_per_block(c, block), block)
    spread = x.reshape(n, block, block, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    return spread.reshape(n, c, h * block, w * block)


def _space_to_depth(x: Tensor, block: int) -> Tensor:
    n, c, h, w = x.shape
    h, w = _per_block(h, block), _per_block(w, block)
    stacked = x.reshape(n, c, h, block, w, block).transpose(0, 3, 5, 1, 2, 4)
    return stacked.reshape(n, c * block * block, h, w)


def _space_to_batch(x: Tensor, block: list[int], paddings: list[list[int]]) -> Tensor:
    rows, columns = block
    x = pad(x, [[0, 0], [0, 0], *paddings])
    n, c, h, w = x.shape
    h, w = _per_block(h, rows), _per_block(w, columns)
    stacked = x.reshape(n, c, h, rows, w, columns).transpose(3, 5, 0, 1, 2, 4)
    return stacked.reshape(rows * columns * n, c, h, w)


def _batch_to_space(x: Tensor, block: list[int]) -> Tensor:
    rows, columns = block
    n, c, h, w = x.shape
    n = _per_block(_per_block(n, rows), columns)
    spread = x.reshape(rows, columns, n, c, h, w).transpose(2, 3, 4, 0, 5, 1)
    return spread.reshape(n, c, h * rows, w * columns)


TABLE: dict[str, Callable[..., Tensor]] = {
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "AVERAGE_POOL_2D": lambda x, **window: _pool("AveragePool", x.real, **window),
    "L2_POOL_2D": lambda x, **window: _pool("AveragePool", x * x, **window).apply("Sqrt"),
    "RESIZE_BILINEAR": _bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
    "DEPTH_TO_SPACE": _depth_to_space,
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
}
