"""Which requests fit in one batch, and how they run as one."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.shapes import open_axes
from nnburst_shared.contract.types import Array

from ...backends import Program
from ...backends.runner import Runner, RunnerOutputs, Stack, Value
from ...tensors import FactoryRegistry
from ..batch_layout import BatchLayout, PaddedAxes
from ..request import BoundRequest
from ..runners import RunnerKey, Runners
from ..streams.program import StreamBinding
from ..streams.stream import Stream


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


class Entry(NamedTuple):
    """One call in a batch."""

    member: Member
    request: BoundRequest
    stream: Stream | None


class Stacker:
    def __init__(self, program: Program, layout: BatchLayout, registry: FactoryRegistry) -> None:
        """`program` is the backend's own."""
        self._program = program
        self._layout = layout
        self.runners = Runners(program, registry)
        axes = {*layout.input_rows.values(), *layout.output_rows.values()}
        self._is_plain = axes == {0} and not layout.padded_inputs
        self._inputs_that_grow = {
            spec.name
            for spec in program.interface.inputs
            if spec.shape is None or len(open_axes(spec)) > 1
        }

    def describe(self, request: BoundRequest) -> Member | None:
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
        if isinstance(request.binding, StreamBinding):
            key = request.binding.runner_key
        else:
            outputs = RunnerOutputs(tuple(request.output_names))
            key = RunnerKey(tuple(feeds), outputs, request.invocation.config)
        in_order = tuple(lengths[number] for number in sorted(lengths))
        return Member((tuple(rest), key), rows.pop(), in_order, feeds, rowless, key)

    def kind_of_call(self, member: Member, stream: Stream | None) -> BatchKind | None:
        """None if this call must run by itself."""
        if not (stream or member.rowless):
            return BatchKind(member.kind)
        extents = []
        for pair, value in zip(stream.pairs, stream.state, strict=False) if stream else ():
            if (name := pair.input.name) not in member.feeds:
                shape, axis = value.shape, self._layout.input_rows[name]
                if shape[axis : axis + 1] != (member.rows,):
                    return None
                if name in self._inputs_that_grow:
                    extents.append((shape[:axis], shape[axis + 1 :]))
        values = [member.feeds[name].tobytes() for name in member.rowless]
        return BatchKind(member.kind, tuple(values), tuple(extents))

    def run(self, entries: Sequence[Entry], kind: Hashable) -> list[list[Array]]:
        """Returns each call's outputs. A stream's next state is left in its binding."""
        assert isinstance(kind, BatchKind)
        first = entries[0].member
        longest: Sequence[int] = [
            max(column) for column in zip(*[e.member.lengths for e in entries], strict=True)
        ]
        key, results, rows = first.runner_key, None, sum([entry.member.rows for entry in entries])
        stacks = self._stacks(entries, kind, longest)
        if self._program.rounds_shapes:
            stacks, rows, longest = self._round_up(stacks, rows, longest)
        runner = self.runners.take(key)
        try:
            if self._is_plain and not (first.rowless or key.outputs.kept):
                results = self._program.run_batch([entry.request.binding for entry in entries])
            results = results or runner.run_stacked(stacks)
            return self._share_out(runner, entries, results, rows, longest)
        finally:
            self.runners.give_back(key, runner)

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

    def _stacks(
        self, entries: Sequence[Entry], kind: BatchKind, longest: Sequence[int]
    ) -> dict[str, Stack]:
        layout, (first, _, first_stream) = self._layout, entries[0]
        parts: dict[str, Sequence[Value]] = {}
        if first_stream:
            states = [stream.state_for(member.feeds) for member, _, stream in entries if stream]
            for pair, held in zip(first_stream.pairs, zip(*states, strict=True), strict=True):
                axis = layout.input_rows[pair.input.name]
                if [value.shape[axis] for value in held] != [e.member.rows for e in entries]:
                    raise InvalidArgumentError("a stream's state has other rows than its call")
                parts[pair.input.name] = held
        # From the kind, since a caller that has given up may overwrite its own.
        rowless = dict(zip(first.rowless, kind.rowless, strict=True))
        stacks = {}
        for name in first.runner_key.inputs:
            if name not in layout.input_rows:
                like = first.feeds[name]
                stacks[name] = Stack([np.ndarray(like.shape, like.dtype, bytearray(rowless[name]))])
                continue
            values = parts.get(name) or [entry.member.feeds[name] for entry in entries]
            extents, fill = self._padded_extents(name, longest), layout.fills.get(name)
            stacks[name] = Stack(values, layout.input_rows[name], extents, fill)
        return stacks

    def _share_out(
        self,
        runner: Runner,
        entries: Sequence[Entry],
        results: Sequence[Value],
        rows: int,
        longest: Sequence[int],
    ) -> list[list[Array]]:
        layout, (read, kept) = self._layout, entries[0].member.runner_key.outputs
        spans, start = [], 0
        for entry in entries:
            spans.append(slice(start, start := start + entry.member.rows))
        columns: list[list[Value]] = []
        for name, result in zip(read + kept, results, strict=True):
            axis, padded = layout.output_rows[name], layout.padded_outputs.get(name, {})
            expected = {axis: rows} | {at: longest[number] for at, number in padded.items()}
            if any(result.shape[at : at + 1] != (extent,) for at, extent in expected.items()):
                raise InvalidArgumentError(f"{name!r} has not the extents of the model's inputs")
            places = [
                _cut(span, axis, padded, entry.member.lengths)
                for entry, span in zip(entries, spans, strict=True)
            ]
            is_kept = len(columns) >= len(read)
            columns.append(runner.split(result, places) if is_kept else [result[p] for p in places])
        outputs = []
        for entry, values in zip(entries, zip(*columns, strict=True), strict=True):
            outputs.append(list(values[: len(read)]))
            if isinstance(binding := entry.request.binding, StreamBinding):
                binding.next_state = values[len(read) :]
        return outputs


def _cut(rows: slice, axis: int, padded: PaddedAxes, lengths: Sequence[int]) -> tuple[slice, ...]:
    """The part of an output that belongs to one caller."""
    place = [slice(None)] * (max([axis, *padded]) + 1)
    place[axis] = rows
    for at, number in padded.items():
        place[at] = slice(lengths[number])
    return tuple(place)
