"""Which requests fit in one batch, and how they run as one."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.shapes import open_axes
from nnburst_shared.contract.types import Array

from ...backends import Program
from ...backends.runner import Runner, Stack, Value
from ...tensors import FactoryRegistry
from .batch_layout import BatchLayout, PaddedAxes
from .carried_state import CarriedState
from .request import TensorRequest
from .runners import RunnerKey, Runners


class Member(NamedTuple):
    """What is known of a request before its calls. Requests of one `kind` can share a batch."""

    kind: Hashable
    rows: int
    lengths: tuple[int, ...]
    """Its extents that are padded."""
    feeds: dict[str, Array]
    rowless: list[str]
    """The inputs that must be equal throughout a batch."""
    runner_key: RunnerKey


class BatchKind(NamedTuple):
    """What the calls of one batch have in common, with what may change from call to call."""

    of_request: Hashable
    rowless: tuple[bytes, ...] = ()
    """The values of `Member.rowless`."""
    state_extents: tuple[Hashable, ...] = ()


class OtherExtentsError(Exception):
    """The output that it names has not the batch's rows and lengths."""


class Stacker:
    def __init__(self, program: Program, layout: BatchLayout, registry: FactoryRegistry) -> None:
        """`program` is the backend's own."""
        self._program = program
        self._layout = layout
        self.runners = Runners(program, registry)
        self._inputs_that_grow = {
            spec.name
            for spec in program.interface.inputs
            if spec.shape is None or len(open_axes(spec)) > 1
        }

    def describe(self, request: TensorRequest) -> Member | None:
        """None if the request must run by itself."""
        layout, names = self._layout, request.inputs.keys()
        optional = {spec.name for spec in self._program.interface.inputs if spec.optional}
        if request.measure or request.uses_buffers or (names & optional) - layout.input_rows.keys():
            return None
        feeds = {name: handle.array for name, handle in request.inputs.items()}
        rows, rowless, rest = set(), [], []
        lengths: dict[int, int] = {}
        for name, array in feeds.items():
            extents = list(array.shape)
            if (axis := layout.input_rows.get(name)) is None:
                if request.staged_inputs:  # Its value is not there yet.
                    return None
                rowless.append(name)
            elif axis < array.ndim:
                rows.add(extents[axis])
                extents[axis] = 0
            else:
                return None
            for axis, number in layout.padded_inputs.get(name, {}).items():
                length = array.shape[axis] if axis < array.ndim else 0
                if not length or lengths.setdefault(number, length) != length:
                    return None
                extents[axis] = self._program.length_class(length)
            rest.append((name, *extents))
        if len(rows) != 1:
            return None
        key = request.runner_key
        in_order = tuple(lengths[number] for number in sorted(lengths))
        return Member((tuple(rest), key), rows.pop(), in_order, feeds, rowless, key)

    def kind_of_call(self, member: Member, state: CarriedState | None) -> BatchKind | None:
        """None if this call must run by itself."""
        if not (state or member.rowless):
            return BatchKind(member.kind)
        extents = []
        for pair, value in zip(state.pairs, state.values, strict=False) if state else ():
            if (name := pair.input.name) not in member.feeds:
                shape, axis = value.shape, self._layout.input_rows[name]
                if shape[axis : axis + 1] != (member.rows,):
                    return None
                if name in self._inputs_that_grow:
                    extents.append((shape[:axis], shape[axis + 1 :]))
        values = [member.feeds[name].tobytes() for name in member.rowless]
        return BatchKind(member.kind, tuple(values), tuple(extents))

    def run(
        self, entries: Sequence[tuple[TensorRequest, Member]], kind: Hashable
    ) -> list[Sequence[Array]]:
        """Returns each call's outputs. Its next state is left in its request."""
        assert isinstance(kind, BatchKind)
        members = self._with_all_feeds(entries, kind)
        results, read = self._results(members), len(members[0].runner_key.outputs.read)
        for (request, _), values in zip(entries, results, strict=True):
            request.next_state = values[read:]
        return [values[:read] for values in results]

    def _results(self, members: Sequence[Member]) -> list[Sequence[Value]]:
        return self._run_together(members[0].runner_key, members)

    def _with_all_feeds(
        self, entries: Sequence[tuple[TensorRequest, Member]], kind: BatchKind
    ) -> list[Member]:
        members = []
        for request, member in entries:
            if carried := request.client.state:
                names = [pair.input.name for pair in carried.pairs]
                state = dict(zip(names, carried.inputs_for(member.feeds), strict=True))
                axes = self._layout.input_rows
                if any(value.shape[axes[name]] != member.rows for name, value in state.items()):
                    raise InvalidArgumentError("a client's state has other rows than its call")
                member = member._replace(feeds=member.feeds | state)
            members.append(member)
        if (first := members[0]).rowless:
            # From the kind, since a caller that has given up may overwrite its own.
            feeds = dict(first.feeds)
            for name, content in zip(first.rowless, kind.rowless, strict=True):
                feeds[name] = np.ndarray(feeds[name].shape, feeds[name].dtype, bytearray(content))
            members[0] = first._replace(feeds=feeds)
        return members

    def _round_up(
        self, stacks: dict[str, Stack], rows: int, longest: Sequence[int]
    ) -> tuple[dict[str, Stack], int, Sequence[int]]:
        more_rows, longer = self._program.rounded_extents(rows, longest)
        for total, lengths in (more_rows, longer), (more_rows, longest), (rows, longer):
            rounded = {
                name: stack._replace(
                    spare_rows=0 if stack.row_axis is None else total - rows,
                    padded_extents=self._padded_extents(name, lengths),
                )
                for name, stack in stacks.items()
            }
            if self._program.takes_shapes({name: stack.shape for name, stack in rounded.items()}):
                return rounded, total, lengths
        return stacks, rows, longest

    def _padded_extents(self, name: str, lengths: Sequence[int]) -> dict[int, int]:
        padded = self._layout.padded_inputs.get(name, {})
        return {axis: lengths[number] for axis, number in padded.items()}

    def _run_together(self, key: RunnerKey, members: Sequence[Member]) -> list[Sequence[Value]]:
        longest: Sequence[int] = [
            max(column) for column in zip(*[member.lengths for member in members], strict=True)
        ]
        layout, rows, stacks = self._layout, sum([member.rows for member in members]), {}
        for name in key.inputs:
            if (axis := layout.input_rows.get(name)) is None:
                stacks[name] = Stack([members[0].feeds[name]])
            else:
                extents, fill = self._padded_extents(name, longest), layout.fills.get(name)
                stacks[name] = Stack([m.feeds[name] for m in members], axis, extents, fill)
        if self._program.rounds_shapes:
            stacks, rows, longest = self._round_up(stacks, rows, longest)
        runner = self.runners.take(key)
        try:
            return self._share_out(runner, key, members, runner.run_stacked(stacks), rows, longest)
        finally:
            self.runners.give_back(key, runner)

    def _share_out(
        self,
        runner: Runner,
        key: RunnerKey,
        members: Sequence[Member],
        results: Sequence[Value],
        rows: int,
        longest: Sequence[int],
    ) -> list[Sequence[Value]]:
        layout, (read, kept) = self._layout, key.outputs
        spans, start = [], 0
        for member in members:
            spans.append(slice(start, start := start + member.rows))
        columns: list[list[Value]] = []
        for name, result in zip(read + kept, results, strict=True):
            axis, padded = layout.output_rows[name], layout.padded_outputs.get(name, {})
            expected = {axis: rows} | {at: longest[number] for at, number in padded.items()}
            if any(result.shape[at : at + 1] != (extent,) for at, extent in expected.items()):
                raise OtherExtentsError(name)
            places = [
                cut(span, axis, padded, member.lengths)
                for member, span in zip(members, spans, strict=True)
            ]
            is_kept = len(columns) >= len(read)
            columns.append(runner.split(result, places) if is_kept else [result[p] for p in places])
        return list(zip(*columns, strict=True))


def cut(rows: slice, axis: int, padded: PaddedAxes, lengths: Sequence[int]) -> tuple[slice, ...]:
    """The part of an output that belongs to one caller."""
    place = [slice(None)] * (max([axis, *padded]) + 1)
    place[axis] = rows
    for at, number in padded.items():
        place[at] = slice(lengths[number])
    return tuple(place)
