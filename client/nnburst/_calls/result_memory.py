"""Private memory for the large results of `Model.run`.

Fresh pages cost more than the copy into them. So when the caller has dropped a result and all views
of it, its memory is kept for a later one.
"""

import math
from collections import deque
from typing import Any

import numpy as np

from nnburst_shared.contract.elements import ALIGNMENT
from nnburst_shared.contract.types import Array, Shape
from nnburst_shared.system.finalizers import Finalizer

LARGE_BYTES = 256 << 10
_MOST_SPARE_BYTES = 256 << 20


class _Loan:
    """The base of a result and of all its views, so it goes when the last of them does."""

    def __init__(self, block: Array) -> None:
        self._block = block
        self.__array_interface__ = block.__array_interface__


class ResultMemory:
    """One workspace's. It keeps at most one block for each output of the model."""

    def __init__(self, outputs: int) -> None:
        # Only single calls of its methods touch it, so threads and finalisers need no lock.
        self._spare: deque[Array] = deque(maxlen=outputs)

    def new_array(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if not LARGE_BYTES <= size <= _MOST_SPARE_BYTES:
            return np.empty(shape, dtype)
        loan = _Loan(block := self._take(size))
        Finalizer(loan, self._spare.append, block)
        return np.asarray(loan)[:size].view(dtype).reshape(shape)

    def copy(self, array: Array) -> Array:
        if array.nbytes < LARGE_BYTES:
            return array.copy()
        result = self.new_array(array.shape, array.dtype)
        result[...] = array
        return result

    def close(self) -> None:
        self._spare.clear()
        self._spare = deque(maxlen=0)

    def _take(self, size: int) -> Array:
        for _ in range(len(self._spare)):
            block = self._spare.popleft()
            if size <= block.size <= 2 * size:
                return block
            self._spare.append(block)
        # Copies are quickest between addresses that are aligned alike, and the pools' are aligned.
        block = np.empty(size + ALIGNMENT, np.uint8)
        return block[-block.ctypes.data % ALIGNMENT :]
