"""Finds an operator that makes a row's results depend on the other rows of its batch. No I/O.

Each backend describes its graph in these terms. What is not seen here rests on the user's word.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

EVERY_AXIS = range(-64, 64)


class Operation(NamedTuple):
    name: str
    reads: Sequence[Hashable]
    """The values whose elements it reads. One whose shape alone it reads is not among them."""
    writes: Sequence[Hashable]
    along: Collection[int] = ()
    """The axes of its first value along which it combines or reorders elements."""
    rank: int = 0
    """Of its first value; 0 if that is unknown."""
    row_axes: Collection[int] | None = None
    """Where its first value has its rows, if the model tells. Otherwise they are followed."""
    permutation: Sequence[int] | None = None
    result_row_axis: int | None = None
    """Where its first result has its rows, if the model tells."""


def blame(operator: str) -> str:
    return f"its {operator} makes each row depend on the others"


def first_mixing(inputs: Mapping[Any, int], operations: Iterable[Operation]) -> str:
    """Says which operator mixes rows, or returns "".

    `inputs` have the axes of their rows. `operations` are in the order of a run.
    """
    row_axis: dict[Hashable, int] = dict(inputs)
    for operation in operations:
        if not (fed := [value for value in operation.reads if value in row_axis]):
            continue
        axis = row_axis[fed[0]]
        if operation.along is EVERY_AXIS or fed[0] == operation.reads[0]:
            rows = [axis] if operation.row_axes is None else operation.row_axes
            along = {a + operation.rank if a < 0 else a for a in operation.along}
            if operation.along is EVERY_AXIS or not along.isdisjoint(rows):
                return blame(operation.name)
        if operation.permutation and axis in operation.permutation:
            axis = operation.permutation.index(axis)
        if operation.result_row_axis is not None:
            axis = operation.result_row_axis
        row_axis.update(dict.fromkeys(operation.writes, axis))
    return ""
