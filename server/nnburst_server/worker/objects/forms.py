"""What the results of one kind of call look like, as far as calls have shown. No I/O."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnburst_shared.contract.sizes import length_class
from nnburst_shared.contract.types import Array, Shape
from nnburst_shared.objects.nesting import Folding, Outline, layout_of
from nnburst_shared.objects.tensors import array_dtype, as_array, is_plain_tensor, is_tensor

Lengths = tuple[int, ...]
"""The extents of all of a call's padded leaves, without their rows."""
_CONSTANT = -1
_TRIALS = 8


class Result:
    """A method's result, taken apart. Unless it is to be read, only its layout is right."""

    def __init__(self, value: Any, is_read: bool = True) -> None:
        folding = Folding(_read_tensor if is_read else _describe_tensor)
        self.outline: Outline = folding.add(value, "")
        self.layouts = [layout_of(leaf, is_on_any_device=True) for leaf in folding.leaves]
        self.leaves = list(map(_on_host, folding.leaves)) if is_read else folding.leaves
        self._folding = folding

    def name_without_rows(self, count: int) -> str | None:
        """A number or a text may sum the rows up, and then belongs to no caller."""
        for name, other in self._folding.others:
            if not (other is None or isinstance(other, type)):
                return name
        for name, leaf in zip(self._folding.names, self.leaves, strict=True):
            if len(leaf) != count or (is_tensor(leaf) and leaf.requires_grad and leaf.is_leaf):
                return name
        return None if self.leaves else ""


class Form:
    """One length proves nothing: a result may have two entries for its two labels, and not for its
    two rows. So it is divided only if results of two different lengths have followed the rows.
    """

    def __init__(self) -> None:
        self.fault = ""
        """Why such calls do not batch."""
        self.trials_left = _TRIALS
        """Of batches with padding."""
        self.counts: set[int] = set()
        self._layout: object = None
        self._shortest: Lengths = ()
        self._longest: Lengths = ()
        self._shapes: tuple[Shape, ...] = ()
        self._causes: list[list[set[int]]] = []
        """For each extent of each leaf's rows, the lengths that it has equalled, or _CONSTANT."""

    def learn(
        self, value: Any, count: int, lengths: Lengths, is_read: bool = True
    ) -> Result | None:
        """`check`, for rows that were not padded."""
        if result := self.check(value, count, lengths, is_read):
            self._shortest = tuple(map(min, self._shortest or lengths, lengths))
            if len(self.counts) < 3 or count == 1:
                self.counts.add(count)
        return result

    def check(
        self, value: Any, count: int, lengths: Lengths, is_read: bool = True
    ) -> Result | None:
        """Takes a result apart, if it has a row for each row, and is like the earlier ones."""
        try:
            result = Result(value, is_read)
            self.fault = self.fault or self._find_fault(result, count, lengths)
        except Exception as error:  # A GPU reports its errors only as the result is copied.
            self.fault = f"gave a result that cannot be taken apart: {error}"[:200]
        if self.fault:
            return None
        self._longest = tuple(map(max, self._longest or lengths, lengths))
        return result

    def allows(self, count: int, lengths: Lengths) -> bool:
        """Code often treats a single row or a short one apart. So one must have run alone."""
        if self.fault or not (1 in self.counts if count == 1 else self.counts):
            return False
        if not lengths:
            return True
        is_long = all(map(int.__ge__, lengths, self._shortest))
        return is_long and self.shapes_for(lengths) is not None

    def padded_lengths(self, lengths: Sequence[Lengths], is_rounded: bool) -> Lengths:
        """Those of a batch. Rounding lets a few graphs serve all, within what has been taken."""
        longest = tuple(map(max, zip(*lengths, strict=True)))
        if not (is_rounded and self._longest):
            return longest
        steps = map(min, map(length_class, longest), self._longest)
        return tuple(map(max, longest, steps))

    def can_tell(self, total: int) -> bool:
        return self.counts != {total}

    def shapes_for(self, lengths: Lengths) -> list[Shape] | None:
        """Of each leaf's rows. None while the calls so far leave one open."""
        shapes = []
        for first, causes in zip(self._shapes, self._causes, strict=True):
            extents = [
                {extent if cause == _CONSTANT else lengths[cause] for cause in possible}
                for extent, possible in zip(first, causes, strict=True)
            ]
            if any(len(possible) != 1 for possible in extents):
                return None
            shapes.append(tuple(possible.pop() for possible in extents))
        return shapes

    def _find_fault(self, result: Result, count: int, lengths: Lengths) -> str:
        if (name := result.name_without_rows(count)) is not None:
            return "gave no result for each row" + (f" in {name!r:.80}" if name else "")
        layouts, shapes = zip(*result.layouts, strict=True)
        if self._layout is None:
            self._layout, self._shapes = (result.outline, layouts), shapes
            self._causes = [[{_CONSTANT, *range(len(lengths))} for _ in shape] for shape in shapes]
        is_alike = self._layout == (result.outline, layouts) and self._narrow(shapes, lengths)
        return "" if is_alike else "gave rows whose type or shape varies"

    def _narrow(self, shapes: tuple[Shape, ...], lengths: Lengths) -> bool:
        if not lengths:
            return shapes == self._shapes
        for shape, first, causes in zip(shapes, self._shapes, self._causes, strict=True):
            for extent, constant, possible in zip(shape, first, causes, strict=True):
                values = *enumerate(lengths), (_CONSTANT, constant)
                possible &= {cause for cause, value in values if value == extent}
        return all(map(all, self._causes))


def _read_tensor(tensor: Any) -> Array | None:
    return None if _is_special(tensor) else as_array(tensor)


def _describe_tensor(tensor: Any) -> Array | None:
    """So that a result on a GPU is not copied only to be looked at."""
    if _is_special(tensor) or not (dtype := array_dtype(tensor)):
        return None
    return np.ndarray(tensor.shape, dtype, bytes(16), strides=[0] * tensor.ndim)


def _is_special(tensor: Any) -> bool:
    is_weight = type(tensor).__name__ != "Tensor" or (tensor.requires_grad and tensor.is_leaf)
    return is_weight or not is_plain_tensor(tensor)


def _on_host(leaf: Any) -> Any:
    is_made = is_tensor(leaf) and not (leaf.requires_grad and leaf.is_leaf)
    return leaf.detach().cpu() if is_made else leaf
