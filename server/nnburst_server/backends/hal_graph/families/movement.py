"""Shapes, and moving elements about."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..net import Tensor, concat, normalise_axis, with_extent
from ..quantisation import convert


def _one_per_axis(x: Tensor, **lists: Sequence[object]) -> None:
    for name, values in lists.items():
        if len(values) != x.rank:
            raise ValueError(f"{name} needs an entry for each axis of {x.shape}, and is {values}")


def _reshape(x: Tensor, shape: list[int]) -> Tensor:
    shape = np.ravel(shape).tolist()
    if shape.count(-1) == 1 and (others := -math.prod(shape)):
        shape[shape.index(-1)] = x.size // others
    return x.reshape(*shape)


def _squeeze(x: Tensor, axes: list[int] | None) -> Tensor:
    ones = {axis for axis, extent in enumerate(x.shape) if extent == 1}
    if (dropped := set(map(x.axis, np.ravel(axes).tolist())) if axes else ones) - ones:
        raise ValueError(f"the axes {axes} of {x.shape} are not all of extent 1")
    return x.reshape(*(extent for axis, extent in enumerate(x.shape) if axis not in dropped))


def _expand_dims(x: Tensor, axis: int) -> Tensor:
    axis = normalise_axis(axis, x.rank + 1)
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


def _transpose(x: Tensor, permutation: list[int] | None) -> Tensor:
    order = list(map(x.axis, permutation or reversed(range(x.rank))))
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{permutation} is no permutation of the axes of {x.shape}")
    return x.transpose(*order)


def _concatenation(tensors: list[Tensor], axis: int) -> Tensor:
    first = tensors[0]
    if any(tensor.rank != first.rank for tensor in tensors):
        raise ValueError("the tensors differ in rank")
    return concat([convert(tensor, first.net.results[0]) for tensor in tensors], first.axis(axis))


def _pack(axis: int, tensors: list[Tensor]) -> Tensor:
    shape = tensors[0].shape
    return _concatenation([_expand_dims(t.expect("each", *shape), axis) for t in tensors], axis)


def _split(x: Tensor, axis: int, count: int) -> list[Tensor]:
    if count != len(x.net.results):
        raise ValueError(f"it makes {count} parts, and has {len(x.net.results)} outputs")
    return x.split(count, x.axis(axis))


def _slice(x: Tensor, begin: list[int] | Tensor, size: list[int]) -> Tensor:
    _one_per_axis(x, size=size)
    if isinstance(begin, Tensor):  # So that a loop over time steps is lowered once.
        begin.expect("begin", x.rank)
        starts = (begin < 0).where(x.net.constant(x.shape, np.int32), begin)
        part = x.move("Slice", starts, starts + size, shape=size)
        # Slice clamps what is out of bounds, and this Reshape then fails.
        return part.move("Reshape", x.net.indices(size), shape=size)
    _one_per_axis(x, begin=begin)
    cuts = {}
    for axis, (start, length, extent) in enumerate(zip(begin, size, x.shape, strict=True)):
        cuts[axis] = slice(start, extent if length == -1 else start + length)
        if not 0 <= start <= cuts[axis].stop <= extent:
            raise ValueError(f"a slice of {size} at {begin} does not lie within {x.shape}")
    return x.cut(cuts)


def _strided_slice(
    x: Tensor,
    begin: list[int],
    end: list[int],
    strides: list[int],
    begin_mask: int,
    end_mask: int,
    shrink_mask: int,
) -> Tensor:
    _one_per_axis(x, begin=begin, end=end, strides=strides)
    x = x.cut(
        {
            axis: slice(
                None if begin_mask >> axis & 1 else begin[axis],
                None if end_mask >> axis & 1 else end[axis],
                strides[axis],
            )
            for axis in range(x.rank)
        }
    )
    shrunk = [axis for axis in range(x.rank) if shrink_mask >> axis & 1]
    if any(strides[axis] < 0 or x.shape[axis] != 1 for axis in shrunk):
        raise ValueError("an axis that shrinks needs a positive stride, and one element")
    return _squeeze(x, shrunk) if shrunk else x


def gather(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    axis = x.axis(axis)
    # ONNX counts negative indices from the end. Here they fail, like any other out of bounds.
    return x.gather((indices < 0).where(x.net.constant(x.shape[axis], np.int32), indices), axis)


def _tile(x: Tensor, multiples: list[int]) -> Tensor:
    _one_per_axis(x, multiples=multiples)
    shape = [extent * multiple for extent, multiple in zip(x.shape, multiples, strict=True)]
    return x.move("Tile", x.net.indices(multiples), shape=shape)


def _reverse(x: Tensor, axis: list[int]) -> Tensor:
    if len(axis) != 1:
        raise ValueError(f"it takes one axis, not {axis}")
    return x.cut({x.axis(axis[0]): slice(None, None, -1)})


def _check_paddings(x: Tensor, paddings: list[list[int]]) -> None:
    if np.shape(paddings) != (x.rank, 2) or np.min(paddings) < 0:
        raise ValueError(f"paddings must be two amounts for each axis of {x.shape}: {paddings}")


def pad(x: Tensor, paddings: list[list[int]], value: Tensor | None = None) -> Tensor:
    _check_paddings(x, paddings)
    filler: Any = value or 0
    if x.codes:
        filler = (value + x.codes.offset).cast(x.dtype) if value else x.codes.zero_point
    shape = [extent + sum(both) for extent, both in zip(x.shape, paddings, strict=True)]
    return x.move("Pad", x.net.indices(np.transpose(paddings).ravel()), filler, shape=shape)


def _mirror_pad(x: Tensor, paddings: list[list[int]], mode: int) -> Tensor:
    _check_paddings(x, paddings)
    if mode not in (0, 1):
        raise ValueError(f"mode is 0 (reflect) or 1 (symmetric), not {mode}")
    for axis, (before, after) in enumerate(paddings):
        if before or after:
            if max(before, after) >= x.shape[axis] + mode:
                raise ValueError(f"axis {axis} is too short to mirror {paddings[axis]} elements")
            whole = np.arange(x.shape[axis])
            picks = np.pad(whole, (before, after), "symmetric" if mode else "reflect")
            x = x.gather(x.net.indices(picks), axis)
    return x


def _channel_shuffle(x: Tensor, groups: int, axis: int) -> Tensor:
    axis = x.axis(axis)
    order = (*range(axis), axis + 1, axis, *range(axis + 2, x.rank + 1))
    grouped = x.reshape(*with_extent(x.shape, axis, groups, x.shape[axis] // max(1, groups)))
    return grouped.transpose(*order).reshape(*x.shape)


TABLE: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "SPLIT": _split,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "GATHER": gather,
    "TILE": _tile,
    "REVERSE": _reverse,
    "PAD": pad,
    "PAD_V2": pad,
    "MIRROR_PAD": _mirror_pad,
    "CHANNEL_SHUFFLE": _channel_shuffle,
    "FILL": lambda shape, value: value.apply("Expand", value.net.indices(shape), shape=shape),
    "RANK": lambda x: x.net.constant(x.rank, np.int32),
}
