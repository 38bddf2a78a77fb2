"""Arrays in shared memory, which a model reads where they lie."""

import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Array

from .._calls import slabs


def empty(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Array:
    """An uninitialised array in shared memory. `Model.run` passes it, or a slice, uncopied."""
    try:
        extents = tuple(
            map(operator.index, shape if isinstance(shape, Sequence) else np.ravel(shape))
        )
        element = np.dtype(dtype)
    except TypeError as error:
        raise InvalidArgumentError(f"no array has shape {shape!r} of {dtype!r}: {error}") from None
    if element.hasobject or min(extents, default=0) < 0:
        raise InvalidArgumentError(f"no shared array can have shape {extents} of {element}")
    block = slabs.allocate(math.prod(extents) * element.itemsize)
    return np.ndarray(extents, element, buffer=block)
