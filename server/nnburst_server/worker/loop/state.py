"""Room for a client's state in the C loop, which runs steps that keep its shape."""

from collections.abc import Sequence

import numpy as np

from nnburst_shared.contract.types import TensorSpec

from ... import native
from ...backends.runner import Value
from ...tensors import TensorHandle

# The loop copies the state at each step. Beside a larger one, Python's time does not matter.
_MOST_BYTES = 256 << 10


def suits_loop(state: Sequence[Value], earlier: Sequence[Value]) -> bool:
    if not all(isinstance(value, np.ndarray) and not value.dtype.hasobject for value in state):
        return False
    has_grown = any(new.shape != old.shape for new, old in zip(state, earlier, strict=False))
    return not has_grown and 0 < sum(value.nbytes for value in state) <= _MOST_BYTES


class NativeState:
    """One request's. state.c moves `later` to `earlier`, and has the engine write `later`."""

    def __init__(
        self, pairs: Sequence[tuple[TensorSpec, TensorSpec]], handles: Sequence[TensorHandle]
    ) -> None:
        """Each of `pairs` is an output, and the input that it becomes."""
        self.pairs = pairs
        self._handles = handles
        self.earlier = [handle.array for handle in handles]
        self.later = list(map(np.empty_like, self.earlier))
        self.fields = native.StateFields()

    def lend(self, state: Sequence[Value], sequence: int) -> bool:
        """Returns False if `state`, which the call `sequence` has made, has other shapes."""
        if [value.shape for value in state] != [array.shape for array in self.later]:
            return False
        for array, value in zip(self.later, state, strict=True):
            array[...] = value
        self.fields.sequence, self.fields.has_advanced = sequence, False
        self.fields.loan.lend()
        return True

    def stop(self) -> int:
        """Keeps the loop from further steps. Returns the sequence number of the latest."""
        self.fields.loan.take_back()
        return int(self.fields.sequence)
