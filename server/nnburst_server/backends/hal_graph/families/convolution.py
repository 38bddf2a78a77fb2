"""Convolutions."""

from collections.abc import Callable

import numpy as np

from ..net import FLOAT, Tensor
from ..quantisation import TIES_AWAY, codes_of
from ..window import Window


def _convolve(x: Tensor, weights: Tensor, bias: Tensor, groups: int, **geometry: int) -> Tensor:
    """`weights` are (out, in / groups, height, width)."""
    channels, per_group, *size = weights.shape
    if groups < 1 or x.shape[1] != per_group * groups or channels % groups:
        raise ValueError(
            f"{channels} filters over {per_group} channels each do not fit "
            f"{x.shape[1]} channels in {groups} groups"
        )
    bias.expect("bias", channels)
    image, attributes = Window.of(tuple(size), **geometry).slide(x.shape[2:])
    shape, net = (x.shape[0], channels, *image), x.net
    if not (x.codes and weights.codes and (codes := codes_of(net.results[0]))):
        return x.apply("Conv", weights, bias, shape=shape, group=groups, **attributes)
    return x.apply(
        "QLinearConv",
        *(net.constant(x.codes.scale, FLOAT), x.codes.zero_point),
        *(weights, net.constant(np.squeeze(weights.codes.scale), FLOAT), weights.codes.zero_point),
        *(net.constant(codes.scale * TIES_AWAY, FLOAT), codes.zero_point),
        bias,
        shape=shape,
        group=groups,
        **attributes,
    ).meaning(codes)


def _check_channel_axis(filter: Tensor, axis: int) -> Tensor:
    if filter.codes and np.ndim(filter.codes.scale) not in (0, filter.rank - axis):
        raise ValueError(f"the filter's channel scales must run along axis {axis}")
    return filter


def _grouped(x: Tensor, filter: Tensor, bias: Tensor, groups: int = 1, **geometry: int) -> Tensor:
    weights = _check_channel_axis(filter, 0).transpose(0, 3, 1, 2)
    return _convolve(x, weights, bias, groups, **geometry)


def _depthwise(x: Tensor, filter: Tensor, bias: Tensor, multiplier: int, **geometry: int) -> Tensor:
    filter.expect("filter", 1, *filter.shape[1:3], x.shape[1] * multiplier)
    weights = _check_channel_axis(filter, 3).transpose(3, 0, 1, 2)
    return _convolve(x, weights, bias, x.shape[1], **geometry)


def _transposed(
    x: Tensor, filter: Tensor, bias: Tensor, output_shape: list[int] | None = None, **geometry: int
) -> Tensor:
    channels, height, width, _ = filter.shape
    _check_channel_axis(filter, 0).expect("filter", channels, height, width, x.shape[1])
    bias.expect("bias", channels)
    if x.codes and filter.codes:
        bias = bias.cast(FLOAT) * (x.codes.scale * np.ravel(filter.codes.scale))
    window = Window.of((height, width), **geometry)
    image, attributes = window.spread(x.shape[2:], tuple(output_shape or ())[2:])
    weights, shape = filter.real.transpose(3, 0, 1, 2), (x.shape[0], channels, *image)
    return x.real.apply("ConvTranspose", weights, bias, shape=shape, **attributes)


TABLE: dict[str, Callable[..., Tensor]] = {
    "CONV_2D": _grouped,
    "GROUPED_CONV_2D": _grouped,
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV_2D": _transposed,
}
