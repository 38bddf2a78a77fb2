"""Runs on values and not on handles: for batches, and for state that stays in the driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract.types import Array, Shape

Value = Any
"""An array, or a runner's own tensor on its device. Both have `shape`, `nbytes` and slicing."""


class Stack(NamedTuple):
    """One input of a batch."""

    parts: Sequence[Value]
    row_axis: int | None = None
    """None for an input without rows. It has one part."""
    padded_extents: Mapping[int, int] = {}
    """By axis. A part that is shorter is followed by `fill`."""
    fill: object = 0
    spare_rows: int = 0
    """Copies of the first row that follow the parts. Only a program that rounds gets any."""

    @property
    def shape(self) -> Shape:
        extents = [self.padded_extents.get(*pair) for pair in enumerate(self.parts[0].shape)]
        if (axis := self.row_axis) is not None:
            extents[axis] = sum([part.shape[axis] for part in self.parts]) + self.spare_rows
        return tuple(extents)

    def to_array(self) -> Array:
        parts, axis = self.parts, self.row_axis
        if self.spare_rows:
            spare = parts[0].take([0] * self.spare_rows, axis)
            return self._replace(parts=[*parts, spare], spare_rows=0).to_array()
        if self.padded_extents:
            whole = np.full(self.shape, self.fill, parts[0].dtype)
            for part, place in zip(parts, self.places(), strict=True):
                whole[place] = part
            return whole
        stacked: Array = parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
        return stacked

    def places(self) -> list[tuple[slice, ...]]:
        """Where each part lies in the whole."""
        places, start = [], 0
        for part in self.parts:
            place = list(map(slice, part.shape))
            if (axis := self.row_axis) is not None:
                place[axis] = slice(start, start := start + part.shape[axis])
            places.append(tuple(place))
        return places


class RunnerOutputs(NamedTuple):
    read: tuple[str, ...]
    """Those that go to a client. They are arrays."""
    kept: tuple[str, ...] = ()
    """Those that become inputs of a later run. They may stay on the device."""


class Runner(ABC):
    """Runs a program on inputs of any shapes, one run at a time.

    A run changes no input. Its results are those that are read, then those that are kept. No later
    run changes them.
    """

    @abstractmethod
    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        """`feeds` are in the order of the interface."""

    def run_stacked(self, stacks: Mapping[str, Stack]) -> Sequence[Value]:
        return self.run({name: stack.to_array() for name, stack in stacks.items()})

    def split(self, kept: Value, places: Sequence[tuple[slice, ...]]) -> list[Value]:
        """Copies of parts of a kept result. A view would keep all of the batch's memory."""
        return [kept[place].copy() for place in places]

    def cancel(self) -> None:  # noqa: B027 (optional)
        """Called from another thread to end a run early. The runner never runs again."""


class FunctionRunner(Runner):
    """For an engine that takes arrays and names, and returns new arrays."""

    def __init__(
        self,
        function: Callable[[Mapping[str, Array], Sequence[str]], Sequence[Array]],
        outputs: RunnerOutputs,
    ) -> None:
        self._function = function
        self._names = outputs.read + outputs.kept

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        return self._function(feeds, self._names)
