"""Reading a feature map within boxes."""

import numpy as np

from nnburst_shared.contract.types import Array

from .arguments import floats

_MOST_SAMPLES = 1 << 14
"""Along one axis of a region."""
_LONGEST_KEYPOINT_OFFSET = 1.5


def _scaled_boxes(
    x: Array, boxes: Array, batch_index: Array, size: tuple[int, int], strides: tuple[float, float]
) -> Array:
    """As (y1, x1, y2, x2) on the map."""
    boxes = floats("boxes", boxes, len(batch_index), 4)
    if not 0 < min(size) <= max(size) <= _MOST_SAMPLES or not min(strides) > 0:
        raise ValueError(f"it cannot have the output size {size} and the strides {strides}")
    if ((batch_index < 0) | (batch_index >= len(x))).any() or not np.isfinite(boxes).all():
        raise ValueError(f"a box is not finite, or in none of the {len(x)} images")
    scaled: Array = boxes[:, [1, 0, 3, 2]] * (1 / np.array(strides * 2, np.float32))
    return scaled


def _bin_weights(starts: Array, ends: Array, bins: int, samples: int, extent: int) -> Array:
    """For each box and bin, how much each row (or column) of the map counts."""
    steps = (np.maximum(ends - starts, 1) / bins)[:, None, None]
    counts = np.full_like(steps, samples) if samples else np.ceil(steps)
    if not 0 < (most := int(counts.max(initial=1))) * bins <= _MOST_SAMPLES or samples < 0:
        raise ValueError(f"a region cannot have {samples or most} samples in each of {bins} bins")
    taken = np.arange(most, dtype=np.float32)
    points = starts[:, None, None] + steps * (np.arange(bins)[:, None] + (taken + 0.5) / counts)
    points = np.clip(points, 0, extent - 1)
    weights = np.zeros((len(starts), bins, extent + 1), np.float32)
    box, bin_, _ = np.indices(points.shape, sparse=True)
    below, share = points.astype(np.intp), (taken < counts) / counts
    np.add.at(weights, (box, bin_, below), (1 - points % 1) * share)
    np.add.at(weights, (box, bin_, below + 1), points % 1 * share)
    return weights[..., :extent]


def roi_align(
    x: Array,
    boxes: Array,
    batch_index: Array,
    out_h: int,
    out_w: int,
    stride_h: float,
    stride_w: float,
    samples_h: int,
    samples_w: int,
) -> list[Array]:
    top, left, bottom, right = _scaled_boxes(
        x, boxes, batch_index, (out_h, out_w), (stride_h, stride_w)
    ).T
    # Bilinear sampling is separable, so each region is two small matrix products.
    rows = _bin_weights(top, bottom, out_h, samples_h, x.shape[1])
    columns = _bin_weights(left, right, out_w, samples_w, x.shape[2])
    result = np.empty((len(boxes), out_h, out_w, x.shape[3]), np.float32)
    x = x.astype(np.float32, copy=False)
    for box, image in enumerate(batch_index):
        ys, xs = _support(rows[box]), _support(columns[box])
        result[box] = columns[box, :, xs] @ np.tensordot(rows[box, :, ys], x[image, ys, xs], 1)
    return [result]


def _support(weights: Array) -> slice:
    used = np.flatnonzero(weights.any(0))
    return slice(used[0], used[-1] + 1)


def _bin_masks(starts: Array, ends: Array, bins: int, extent: int) -> Array:
    """For each box and bin, which rows (or columns) of the map lie in it."""
    starts, ends = (np.trunc(edge + np.copysign(0.5, edge)) for edge in (starts, ends))
    steps = np.maximum(ends - starts + 1, 1) / bins
    edges = starts[:, None] + steps[:, None] * np.arange(bins + 1, dtype=np.float32)
    lines = np.arange(extent)
    masks: Array = (lines >= np.floor(edges[:, :-1, None])) & (lines < np.ceil(edges[:, 1:, None]))
    return masks


def roi_pooling(
    x: Array,
    boxes: Array,
    batch_index: Array,
    out_h: int,
    out_w: int,
    stride_h: float,
    stride_w: float,
) -> list[Array]:
    top, left, bottom, right = _scaled_boxes(
        x, boxes, batch_index, (out_h, out_w), (stride_h, stride_w)
    ).T
    rows = _bin_masks(top, bottom, out_h, x.shape[1])
    columns = _bin_masks(left, right, out_w, x.shape[2])
    result = np.empty((len(boxes), out_h, out_w, x.shape[3]), np.float32)
    for box, image in enumerate(batch_index):
        bands = np.stack([x[image, mask].max(0, initial=-np.inf) for mask in rows[box]], 1)
        result[box] = np.stack([bands[mask].max(0, initial=-np.inf) for mask in columns[box]], 1)
    result[~(np.expand_dims(rows.any(2), 2) & np.expand_dims(columns.any(2), 1))] = 0
    return [result]


def heatmap_max_keypoint(heatmaps: Array, boxes: Array) -> list[Array]:
    count, side, _, keypoints = heatmaps.shape
    epsilon = 1e-3 if heatmaps.dtype == np.float16 else 1e-5
    maps = floats("heatmaps", heatmaps, count, side, side, keypoints).transpose(0, 3, 1, 2)
    boxes = floats("boxes", boxes, count, 4)[:, None]
    row, column = np.divmod(maps.reshape(count, keypoints, side * side).argmax(2), side)
    mirrored = np.pad(maps, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect")
    box, keypoint = np.indices(row.shape, sparse=True)

    def near(down: int, right: int) -> Array:
        values: Array = mirrored[box, keypoint, row + 1 + down, column + 1 + right]
        return values

    # The peak of the quadratic through the maximum's neighbourhood.
    peak = near(0, 0)
    gx, gy = (near(0, 1) - near(0, -1)) / 2, (near(1, 0) - near(-1, 0)) / 2
    xx, yy = near(0, -1) - 2 * peak + near(0, 1), near(-1, 0) - 2 * peak + near(1, 0)
    xy = (near(-1, -1) - near(-1, 1) - near(1, -1) + near(1, 1)) / 4
    determinant = xx * yy - xy * xy
    is_flat = np.abs(determinant) < epsilon * (1 + xx * yy)
    offsets = np.where(is_flat, 0, np.stack([xy * gy - yy * gx, xy * gx - xx * gy]) / determinant)
    dx, dy = offsets / np.maximum(np.abs(offsets).max(0) / _LONGEST_KEYPOINT_OFFSET, 1)
    scores = peak + gx * dx + gy * dy + (xx * dx * dx + 2 * xy * dx * dy + yy * dy * dy) / 2
    within = (np.stack([column + dx, row + dy], 2) + 0.5) / side
    return [scores, boxes[..., :2] + (boxes[..., 2:] - boxes[..., :2]) * within]
