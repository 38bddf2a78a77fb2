"""The one detection operation that ONNX expresses. The others are the CPU context's."""

from collections.abc import Callable

from ..net import Tensor, concat
from .movement import gather


def _transform(boxes: Tensor, deltas: Tensor, batch_index: Tensor, image_sizes: Tensor) -> Tensor:
    count, classes = deltas.shape[0], deltas.shape[1] // 4
    image_sizes.expect("image_sizes", image_sizes.shape[0], 2)
    low, high = boxes.expect("boxes", count, 4).real.reshape(count, 1, 4).split(2, 2)
    shifts, growths = deltas.real.reshape(count, classes, 4).split(2, 2)
    sides = high - low
    centres = low + sides * 0.5 + shifts * sides
    halves = growths.apply("Exp") * sides * 0.5
    sizes = gather(image_sizes.real, 0, batch_index.expect("batch_index", count))
    edges = sizes.gather(boxes.net.indices([[1, 0, 1, 0]]), 1)
    moved = concat([centres - halves, centres + halves], 2).apply("Relu").apply("Min", edges)
    return moved.reshape(*deltas.shape)


TABLE: dict[str, Callable[..., Tensor]] = {"AXIS_ALIGNED_BBOX_TRANSFORM": _transform}
