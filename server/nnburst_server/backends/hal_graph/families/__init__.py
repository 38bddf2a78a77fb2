"""The table of lowerings.

A lowering takes an operation's inputs by the names of its signature: parameters as Python values,
the rest as tensors, and None for what has no value. It returns the results, quantised or not, and
raises ValueError for what does not fit. It never sees `act` or `nchw`: images are NCHW here.
"""

from collections.abc import Callable, Sequence

from ..net import Tensor
from . import (
    boxes,
    convolution,
    elementwise,
    images,
    lookup,
    matrices,
    movement,
    recurrent,
    reductions,
)

Lowering = Callable[..., Tensor | Sequence[Tensor]]

LOWERINGS: dict[str, Lowering] = {
    **boxes.TABLE,
    **convolution.TABLE,
    **elementwise.TABLE,
    **images.TABLE,
    **lookup.TABLE,
    **matrices.TABLE,
    **movement.TABLE,
    **recurrent.TABLE,
    **reductions.TABLE,
}
