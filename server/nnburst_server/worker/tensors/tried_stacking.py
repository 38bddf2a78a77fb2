"""Runs the batches that are on trial: together, one by one, and among made-up calls."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from ...backends import Program
from ...backends.rows import not_the_rows
from ...backends.runner import RunnerOutputs, Value
from ...tensors import FactoryRegistry
from ..handling.rounding import epsilon_of
from .batch_layout import BatchLayout
from .batch_trial import BatchTrial, Outputs
from .carried_state import CarriedState
from .runners import RunnerKey
from .stacking import BatchKind, Member, OtherExtentsError, Stacker, cut


class TriedStacker(Stacker):
    def __init__(
        self, program: Program, layout: BatchLayout, registry: FactoryRegistry, trial: BatchTrial
    ) -> None:
        super().__init__(program, layout, registry)
        self.trial = trial

    def kind_of_call(self, member: Member, state: CarriedState | None) -> BatchKind | None:
        return None if self.trial.unbatched_reason else super().kind_of_call(member, state)

    def _results(self, members: Sequence[Member]) -> list[Sequence[Value]]:
        most_rows = self.trial.rows_to_try(sum([member.rows for member in members]))
        return self._try(members, most_rows) if most_rows else super()._results(members)

    def _run_together(self, key: RunnerKey, members: Sequence[Member]) -> list[Sequence[Value]]:
        try:
            return super()._run_together(key, members)
        except OtherExtentsError as error:
            self.trial.fail(not_the_rows(str(error), "a batch gave it other extents"))
            raise

    def _try(self, members: Sequence[Member], most_rows: int) -> list[Sequence[Value]]:
        """Runs the calls together and apart, and returns what they gave apart."""
        asked, names = members[0].runner_key, tuple(self._layout.output_rows)
        key = asked._replace(outputs=RunnerOutputs(names))  # Later calls may ask for others.
        # Copies, since a caller that gives up may overwrite its inputs between the runs.
        calls = [self._remade(member, members[0], _copied) for member in members]
        together = self._run_together(key, calls) if len(calls) > 1 else []
        alone = [self._run_alone(key, call) for call in calls]
        if together:
            self.trial.compare(names, alone, together)
        has_met_others = False
        with suppress(Exception):  # A model may refuse made-up inputs, or so many rows.
            has_met_others = self._try_among_others(key, calls, alone, most_rows)
        if together or has_met_others:
            self.trial.count(most_rows)
        positions = list(map(names.index, asked.outputs.read + asked.outputs.kept))
        return [[outputs[at] for at in positions] for outputs in alone]

    def _try_among_others(
        self, key: RunnerKey, calls: Sequence[Member], alone: Sequence[Outputs], most_rows: int
    ) -> bool:
        """Runs one of the calls in a batch with made-up ones. Returns False if none would fit."""
        at = min(range(len(calls)), key=lambda at: calls[at].rows or most_rows)
        call = calls[at]
        if self.trial.unbatched_reason or not 0 < 2 * call.rows <= most_rows:
            return False
        other = self._shortened(self._remade(call, call, _altered))
        batch = [(other, self._run_alone(key, other))] * (most_rows // call.rows)
        batch[1] = call, alone[at]
        together = self._run_together(key, [member for member, _ in batch])
        self.trial.compare(key.outputs.read, [outputs for _, outputs in batch], together)
        return True

    def _remade(self, member: Member, first: Member, change: Callable[[Value], Value]) -> Member:
        rows, names = self._layout.input_rows, member.runner_key.inputs
        feeds = {n: change(member.feeds[n]) if n in rows else first.feeds[n] for n in names}
        return member._replace(feeds=feeds)

    def _shortened(self, member: Member) -> Member:
        """So that a batch pads it."""
        lengths, feeds = tuple(max(1, length - 1) for length in member.lengths), dict(member.feeds)
        for name, padded in self._layout.padded_inputs.items():
            place = cut(slice(None), self._layout.input_rows[name], padded, lengths)
            feeds[name] = np.ascontiguousarray(feeds[name][place])
        return member._replace(lengths=lengths, feeds=feeds)

    def _run_alone(self, key: RunnerKey, member: Member) -> Outputs:
        runner = self.runners.take(key)
        try:
            return runner.run(member.feeds)
        finally:
            self.runners.give_back(key, runner)


def _copied(value: Value) -> Value:
    return value.copy() if isinstance(value, np.ndarray) else value


def _altered(value: Value) -> Value:
    """Other numbers, since calls that happen to be alike would hide the mixing of their rows.

    Each moves towards zero without reaching it, so an index or a divisor stays valid.
    """
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "iu":
        return np.where(value > 0, value - value // 2, value)
    if epsilon_of(value):
        steps = np.arange(value.size).reshape(value.shape) % 7 + 1
        return (value / 2 + np.where(value < 0, -steps, steps) / 32).astype(value.dtype)
    return value
