"""The weights of an update, as they lie in a file."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract import shapes
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.suggestions import suggestion
from nnburst_shared.contract.types import Array, Shape
from nnburst_shared.system.raw_tensors import is_plain_memory, stored_bytes

_MOST_LISTED = 12


class Weight(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return stored_bytes(self.dtype, self.shape)


class WeightFile(NamedTuple):
    path: str
    weights: Mapping[str, Weight]
    """The latest come last."""
    is_recycled: bool = False
    """Whether later updates will come in the very same pages."""

    def arrays(self, data: Array | None = None) -> dict[str, Array]:
        """Views of `data`, or else of the file, which writing to them does not change."""
        if data is None:
            has_bytes = os.path.getsize(self.path) > 0
            data = np.memmap(self.path, np.uint8, "c") if has_bytes else np.empty(0, np.uint8)
        for name, weight in self.weights.items():
            if not is_plain_memory(weight.dtype):
                raise InvalidArgumentError(f"the model has no weight {name!r} of {weight.dtype}")
        return {n: np.ndarray(w.shape, w.dtype, data, w.offset) for n, w in self.weights.items()}


def check_weight(name: str, given: Weight, own: Mapping[str, Weight]) -> None:
    """`own` are the model's."""
    if name not in own:
        listed = shapes.quoted(list(own)[:_MOST_LISTED]) + ", ..." * (len(own) > _MOST_LISTED)
        raise InvalidArgumentError(
            f"the model has no weight {name!r}{suggestion(name, own)}; it has {listed or 'none'}"
        )
    dtype, shape, _ = own[name]
    if given.shape != shape:
        raise InvalidArgumentError(f"the weight {name!r} has the shape {shape}, not {given.shape}")
    if given.dtype != dtype:
        raise InvalidArgumentError(
            f"the weight {name!r} is {dtype}, not {given.dtype}; "
            f"if that is meant, convert it with .astype('{dtype}')"
        )
