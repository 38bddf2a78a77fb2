"""Runs the waiting calls of a batched method as one."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from nnburst_shared.objects.messages import CALL
from nnburst_shared.objects.nesting import Folded, is_table

from . import rows
from .exchange import Exchange
from .forms import Form, Lengths, Result
from .lanes import Flow
from .lone_calls import FIRST
from .packing import Packed, failure
from .performer import Finish
from .row_calls import Member, RowCall, RowRunner
from .sameness import is_same

if TYPE_CHECKING:
    from .transfers import Transfers


class Batches:
    def __init__(self, runner: RowRunner) -> None:
        self.runner, self._performer = runner, runner.performer
        hosted = runner.performer.hosted
        self._pad, self._rounds_lengths = hosted.settings.pad, hosted.settings.cuda_graphs
        self.on_result: Callable[[Sequence[Exchange], Sequence[RowCall], Form, Result], None]
        self.on_result = lambda *_: None
        self.transfers: Transfers | None = None
        if hosted.placement and hosted.placement.is_gpu and hosted.settings.batched:
            from . import transfers  # It imports PyTorch.

            self.transfers = transfers.Transfers(hosted.placement.device, runner.performer.lanes)

    def may_join(self, exchange: Exchange) -> bool:
        lengths: Lengths = ()
        if self._pad:
            try:
                lengths = RowCall.read(exchange).lengths
            except BaseException:  # The call says why when it runs alone.
                return False
            finally:
                exchange.give_back()
        return self.runner.kind_of(exchange).form.allows(exchange.key.rows, lengths)

    def answer(self, members: Sequence[Member]) -> Flow[str]:
        """Returns "" for a batch that has worked. Members without a reply are to run alone."""
        exchanges = [member.exchange for member in members]
        form = self.runner.kind_of(exchanges[0]).form
        try:
            reason = yield from self._answer(members, exchanges, form)
        finally:
            for exchange in exchanges:
                exchange.give_back()
        if form.fault:
            self.runner.lone_calls.note_fault(exchanges[0].key, form.fault)
        return reason

    def _answer(
        self, members: Sequence[Member], exchanges: list[Exchange], form: Form
    ) -> Flow[str]:
        performer, counts = self._performer, [exchange.key.rows for exchange in exchanges]
        if form.fault or not form.can_tell(sum(counts)):
            return FIRST
        began = monotonic()
        try:
            calls = list(map(RowCall.read, exchanges))
            lengths = [call.lengths for call in calls] if self._pad else [()]
            longest = form.padded_lengths(lengths, self._rounds_lengths)
            whole = self.join(calls, exchanges, longest)
        except BaseException as error:  # If one call is at fault, it says why itself.
            return f"could not be joined with waiting calls: {error}"[:200]
        for member, call in zip(members, calls, strict=True):
            if call.dropped:
                yield from performer.drop(member.holder, call.dropped)
        name, is_tried = calls[0].name, form.trials_left > 0 and set(lengths) != {longest}
        seen = partial(self.on_result, exchanges, calls, form)
        divide = partial(self._divide, form, counts, lengths, longest, is_tried, seen)
        finish = self.transfers.download if self.transfers else divide
        outcome, thread = yield from self.runner.run(calls[0], whole, exchanges, finish)
        if self.transfers and hasattr(outcome, "done"):
            box = yield from self.transfers.arrival(outcome, began)
            outcome = box and divide(name, box)
        if type(outcome) is not list:
            have_left = all(exchange.has_given_up() for exchange in exchanges)
            if have_left or performer.hosted.is_pure(CALL, None, name):
                return "raised in a batch"
            outcome = [outcome or _not_divided(name, form)] * len(members)
            form.fault = form.fault or "raised in a batch, and is stateful"
        elif is_tried:
            form.trials_left -= 1
            for member, padded in zip(members, outcome, strict=True):
                yield from performer.answer(*member, partial(self._compare, form, padded))
            return form.fault
        starts = rows.starts_of(counts)
        for member, call, packed, start in zip(members, calls, outcome, starts, strict=True):
            if member.exchange.has_shared_arguments and not self.transfers:
                _write_back(whole, call.leaves, start)
            self.runner.reply(member, call, packed, thread)
        return ""

    def join(
        self, calls: Sequence[RowCall], exchanges: Sequence[Exchange], longest: Lengths
    ) -> list[Any]:
        first, whole, extents = calls[0], [], iter(longest)
        for at, parts in enumerate(zip(*[call.leaves for call in calls], strict=True)):
            if first.is_padded(at):
                shape = [next(extents) for _ in parts[0].shape[1:]]
                whole.append(rows.join_padded(parts, shape, self._pad[first.pad_names[at]]))
            elif (
                self.transfers and (gathered := self.transfers.gather(parts, exchanges)) is not None
            ):
                whole.append(gathered)
            else:
                whole.append(rows.join(parts))
            if is_table(whole[-1]) and not whole[-1].index.is_unique:
                raise ValueError("the labels of their rows repeat; use reset_index(drop=True)")
        return whole

    def _divide(
        self,
        form: Form,
        counts: Sequence[int],
        lengths: Sequence[Lengths],
        longest: Lengths,
        is_tried: bool,
        seen: Callable[[Result], None],
        name: str,
        box: list[Any],
    ) -> list[Packed] | list[list[Any]] | None:
        """Each member's reply, or for a trial its leaves."""
        if not (result := form.check(box.pop(), sum(counts), longest)):
            return None
        seen(result)
        uncut = [[()] * len(result.leaves)] * len(counts)
        shapes: Any = list(map(form.shapes_for, lengths)) if longest else uncut
        columns = zip(result.leaves, zip(*shapes, strict=True), strict=True)
        parts = zip(*[rows.split(leaf, counts, cuts) for leaf, cuts in columns], strict=True)
        if is_tried:
            return [list(map(rows.copy, leaves)) for leaves in parts]
        pack, outline = self._performer.packer.result, result.outline
        return [pack([Folded(outline, leaves)]) for leaves in parts]

    def _compare(
        self, form: Form, padded: list[Any], exchange: Exchange, fields: list[Any]
    ) -> Finish[Packed]:
        """In a trial each call runs alone too, and its caller gets that answer."""
        finish, modes = self.runner.watch(exchange, fields), self._performer.modes_for(fields[5])

        def compare(name: str, box: list[Any]) -> Packed:
            try:
                is_harmless = is_same(Result(box[0]).leaves, padded, modes)
            except Exception:
                is_harmless = False
            if not is_harmless:
                form.fault = "gave another answer with padding than alone; give it a mask"
            return finish(name, box)

        return compare


def _write_back(whole: Sequence[Any], leaves: Sequence[Any], start: int) -> None:
    for joined, part in zip(whole, leaves, strict=True):
        if type(part) is not list and not is_table(part):
            rows.write_back(rows.cut(joined, start, len(part), part.shape[1:]), part)


def _not_divided(name: str, form: Form) -> Packed:
    message = f"{name} {form.fault} in a batch, and is not run again since the object is stateful"
    return failure("GeneralFailureError", message)
