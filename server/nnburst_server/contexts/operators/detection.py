"""Choosing boxes. A box is (x1, y1, x2, y2), or the same with y first."""

from collections.abc import Callable

import numpy as np

from nnburst_shared.contract.types import Array

from .arguments import floats

_Decay = Callable[[Array], Array]
"""From overlaps with a chosen box to the factors for the others' scores."""


def _overlaps(box: Array, others: Array) -> Array:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.maximum(sides, 0).prod(1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    overlaps: Array = np.nan_to_num(shared / (areas - shared))
    return overlaps


def _best_first(scores: Array, most: int = -1) -> Array:
    """Returns the positions of the `most` best scores, or of all if `most` is negative."""
    return np.argsort(-scores, kind="stable")[: most if most >= 0 else None]


def _suppress(boxes: Array, scores: Array, left: Array, threshold: float, most: int) -> Array:
    """Goes through `left`, best first, and drops each box that overlaps a kept one too much."""
    left, kept = left[_best_first(scores[left])], list[int]()
    while left.size and len(kept) != most:
        kept.append(left[0])
        left = left[1:][_overlaps(boxes[left[0]], boxes[left[1:]]) < threshold]
    return np.array(kept, np.intp)


def _suppress_softly(
    boxes: Array, scores: Array, left: Array, decay: _Decay, least: float, most: int
) -> Array:
    """Lowers the scores of overlapping boxes in place, and drops those below `least`."""
    kept = list[int]()
    while left.size and len(kept) != most:
        kept.append(best := left[scores[left].argmax()])
        left = left[left != best]
        scores[left] *= decay(_overlaps(boxes[best], boxes[left]))
        left = left[scores[left] >= least]
    return np.array(kept, np.intp)


def _moved(centres: Array, sides: Array, deltas: Array) -> Array:
    centres, halves = centres + deltas[..., :2] * sides, np.exp(deltas[..., 2:4]) * sides / 2
    return np.concatenate([centres - halves, centres + halves], -1)


def _pairs(rows_of_class: dict[int, Array]) -> tuple[Array, Array]:
    rows = np.concatenate([np.empty(0, np.intp), *rows_of_class.values()])
    counts = [len(chosen) for chosen in rows_of_class.values()]
    return rows, np.repeat(np.array(list(rows_of_class), np.intp), counts)


def box_with_nms_limit(
    scores: Array,
    boxes: Array,
    batch_index: Array,
    score_threshold: float,
    max_per_image: int,
    kernel: int,
    iou_threshold: float,
    sigma: float,
    drop_threshold: float,
) -> list[Array]:
    decays: dict[int, _Decay] = {
        0: lambda overlaps: overlaps < iou_threshold,
        1: lambda overlaps: np.where(overlaps < iou_threshold, 1, 1 - overlaps),
        2: lambda overlaps: np.exp(-overlaps * overlaps / sigma),
    }
    if kernel not in decays:
        raise ValueError(f"the kernel is 0 (hard), 1 (linear) or 2 (Gaussian), not {kernel}")
    count, classes = scores.shape
    boxes = floats("boxes", boxes, count, 4 * classes).reshape(count, classes, 4)
    floats("batch_index", batch_index, count)
    scores = scores.astype(np.float32)
    chosen = [(np.empty(0, np.intp),) * 2]
    for image in np.unique(batch_index):
        admitted = (batch_index == image)[:, None] & (scores > score_threshold)
        rows, labels = _pairs(
            {
                label: _suppress_softly(
                    boxes[:, label],
                    scores[:, label],
                    np.flatnonzero(admitted[:, label]),
                    decays[kernel],
                    drop_threshold,
                    max_per_image,
                )
                for label in range(1, classes)
            }
        )
        best = _best_first(scores[rows, labels], max_per_image)
        best = best[np.argsort(labels[best], kind="stable")]
        chosen.append((rows[best], labels[best]))
    rows, labels = map(np.concatenate, zip(*chosen, strict=True))
    return [scores[rows, labels], boxes[rows, labels], labels, batch_index[rows]]


def generate_proposals(
    scores: Array,
    deltas: Array,
    anchors: Array,
    image_sizes: Array,
    stride_h: float,
    stride_w: float,
    pre_nms_count: int,
    post_nms_count: int,
    iou_threshold: float,
    min_size: float,
) -> list[Array]:
    images, height, width, count = scores.shape
    deltas = floats("deltas", deltas, images, height, width, 4 * count).reshape(images, -1, 4)
    anchors = floats("anchors", anchors, count, 4)
    edges = floats("image_sizes", image_sizes, images, 2)[:, ::-1]
    scores = scores.astype(np.float32).reshape(images, -1)
    rows, columns = np.indices((height, width, 1), np.float32)[:2]
    origins = np.stack([columns * stride_w, rows * stride_h], -1)
    sides = np.tile(anchors[:, 2:] - anchors[:, :2], (height * width, 1))
    centres = (origins + anchors[:, :2]).reshape(-1, 2) + sides / 2
    found = [(np.empty(0, np.float32), np.empty((0, 4), np.float32), np.empty(0, np.intp))]
    for image in range(images):
        best = _best_first(scores[image], pre_nms_count or -1)
        boxes = _moved(centres[best], sides[best], deltas[image, best])
        boxes = np.clip(boxes, 0, np.tile(edges[image], 2))
        spans = boxes[:, 2:] - boxes[:, :2]
        fit = np.flatnonzero(
            ((spans > min_size) & (boxes[:, :2] + spans / 2 < edges[image])).all(1)
        )
        kept = _suppress(boxes, scores[image, best], fit, iou_threshold, post_nms_count or -1)
        found.append((scores[image, best[kept]], boxes[kept], np.full(len(kept), image)))
    return list(map(np.concatenate, zip(*found, strict=True)))


def postprocess(
    scores: Array,
    deltas: Array,
    anchors: Array,
    regular_nms: bool,
    max_detections: int,
    max_classes_per_detection: int,
    max_per_class: int,
    score_threshold: float,
    iou_threshold: float,
    background_in_labels: bool,
    **scales: float,
) -> list[Array]:
    images, count, classes = scores.shape
    divisors = np.array([scales[f"scale_{part}"] for part in "yxhw"], np.float32)
    deltas = floats("deltas", deltas[..., :4], images, count, 4) / divisors
    anchors, scores = floats("anchors", anchors, count, 4), scores.astype(np.float32)
    slots = max_detections * (1 if regular_nms else max_classes_per_detection)
    if classes < 2 or max_detections < 1 or slots < 1:
        raise ValueError("it needs a class besides the background, and room for a detection")
    results = [np.zeros((images, *shape)) for shape in ((slots,), (slots, 4), (slots,), ())]

    def suppress(boxes: Array, merits: Array, most: int) -> Array:
        admitted = np.flatnonzero(merits > score_threshold)
        return _suppress(boxes, merits, admitted, iou_threshold, most)

    for image, table in enumerate(scores):
        boxes = _moved(anchors[:, :2], anchors[:, 2:], deltas[image])
        if regular_nms:
            rows, labels = _pairs(
                {n: suppress(boxes, table[:, n], max_per_class) for n in range(1, classes)}
            )
            best = _best_first(table[rows, labels], max_detections)
            rows, labels = rows[best], labels[best]
        else:
            rows = suppress(boxes, table[:, 1:].max(1), max_detections)
            ranked = np.argsort(-table[rows, 1:], 1, kind="stable")[:, :max_classes_per_detection]
            rows, labels = rows.repeat(ranked.shape[1]), ranked.ravel() + 1
        found = table[rows, labels], boxes[rows], labels - (not background_in_labels)
        for result, values in zip(results, found, strict=False):
            result[image, : len(rows)] = values
        results[3][image] = len(rows)
    return results
