"""Follows a batch's rows through a graph, to tell whether they stay apart. No I/O.

Each backend describes its graph in these terms. What is not settled here is left to a trial.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nnburst_shared.contract import shapes
from nnburst_shared.contract.types import Interface

EVERY_AXIS = range(-64, 64)


class RowAxes(NamedTuple):
    """The axis along which the worker would stack each input, and cut each output."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


class RowFindings(NamedTuple):
    unbatched_reason: str = ""
    are_apart: bool = False
    """Whether it is shown that each row of the outputs depends on that row of the inputs alone."""
    epsilon: float = 0.0
    """Of the coarsest floating-point type in which the model computes, if that is known."""


class Operation(NamedTuple):
    name: str
    reads: Sequence[Hashable]
    """The values whose elements it reads."""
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
    measures: Sequence[Hashable] = ()
    """The values of which it reads only the shape."""
    sized_by: Sequence[Hashable] = ()
    """The values whose elements decide the extents of its results."""
    has_known_extents: bool = False
    """Whether the extents of its results are known to follow from those of the model's inputs."""
    keeps_apart: Collection[Hashable] | None = None
    """The values whose rows it is known to keep apart. None if nothing is known of it."""


def blame(operator: str) -> str:
    return f"its {operator} makes each row depend on the others"


def not_the_rows(output: str, why: str) -> str:
    return f"its output {output!r} is not known to have the rows, since {why}"


def misnamed_output(interface: Interface, axes: RowAxes) -> str:
    """Says which output would be cut along an axis that is named unlike the inputs' rows."""
    names = {
        shapes.name_at(s, axes.inputs[s.name]) for s in interface.inputs if s.name in axes.inputs
    }
    for spec in interface.outputs:
        if (name := shapes.name_at(spec, axes.outputs[spec.name])) not in names:
            return not_the_rows(spec.name, f"no input has the extent {name or '?'}")
    return ""


def follow(
    inputs: Mapping[Any, int], outputs: Mapping[Any, str], operations: Sequence[Operation]
) -> RowFindings:
    """`inputs` have the axes of their rows, and `outputs` their names.

    `operations` are in the order of a run.
    """
    reason = _first_mixing(inputs, operations) or _sized_by_data(inputs, outputs, operations)
    return RowFindings(reason, not reason and _kept_apart(inputs, operations) >= outputs.keys())


def _first_mixing(inputs: Mapping[Any, int], operations: Iterable[Operation]) -> str:
    """A trial could miss these, since some mix rows only for rare values."""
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


def _sized_by_data(
    inputs: Iterable[Hashable], outputs: Mapping[Any, str], operations: Iterable[Operation]
) -> str:
    """No trial can settle these: a detector may find one box in each image for a long time."""
    data = set(inputs)
    sizer: dict[Hashable, str] = {}
    """For each value whose extents may depend on the rows' values, the operator that is why."""
    for operation in operations:
        cause = next((sizer[v] for v in (*operation.reads, *operation.measures) if v in sizer), "")
        if not cause and not data.isdisjoint(operation.sized_by):
            cause = operation.name
        if cause or not data.isdisjoint(operation.reads):
            data.update(operation.writes)
        if cause and not operation.has_known_extents:
            sizer.update(dict.fromkeys(operation.writes, cause))
    for value, name in outputs.items():
        if value in sizer:
            return not_the_rows(name, f"its {sizer[value]} may size it by the inputs' values")
    return ""


def _kept_apart(inputs: Iterable[Hashable], operations: Iterable[Operation]) -> set[Hashable]:
    """The values of which each row is shown to depend on that row of the inputs alone."""
    apart = set(inputs)
    dependent = set(apart)
    """On the rows' values, or on their number."""
    for operation in operations:
        if not (fed := dependent.intersection((*operation.reads, *operation.measures))):
            continue
        dependent.update(operation.writes)
        if operation.has_known_extents:
            fed.difference_update(operation.sized_by)
        if operation.keeps_apart is not None and fed <= apart.intersection(operation.keeps_apart):
            apart.update(operation.writes)
    return apart
