"""Runs the waiting calls of a batched method as one."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from nnburst_shared.objects.messages import CALL

from . import rows
from .callers import Callers
from .exchange import Exchange, read_header
from .holdings import Holder
from .lanes import Flow
from .packing import Packed, failure
from .performer import Performer
from .rows import Form

_MOST_KINDS = 1024


class Batches:
    def __init__(self, performer: Performer) -> None:
        self._performer = performer
        self._forms: dict[Hashable, Form] = {}

    def form_of(self, kind: Hashable) -> Form:
        if kind not in self._forms and len(self._forms) >= _MOST_KINDS:
            del self._forms[next(iter(self._forms))]
        return self._forms.get(kind) or self._forms.setdefault(kind, Form())

    def answer_alone(self, exchange: Exchange, holder: Holder) -> Flow[None]:
        """It learns the form of the result, if the call has rows."""
        kind, count = exchange.read_batch_key()
        finish = partial(self._learn, self.form_of(kind), count) if count else None
        return self._performer.answer(exchange, holder, finish)

    def answer_together(self, members: Sequence[tuple[Exchange, Holder]]) -> Flow[None]:
        """If it leaves the exchanges without replies, the calls are to run one by one."""
        try:
            yield from self._answer(members)
        finally:
            for exchange, _ in members:
                exchange.give_back()

    def _answer(self, members: Sequence[tuple[Exchange, Holder]]) -> Flow[None]:
        performer, exchanges = self._performer, [exchange for exchange, _ in members]
        kinds, counts = zip(*(exchange.read_batch_key() for exchange in exchanges), strict=True)
        if (form := self.form_of(kinds[0])).fault or not form.can_tell(sum(counts)):
            return
        try:
            calls = list(map(_read, exchanges))
            parts = [call[2][0] for call in calls]
            whole = rows.join(parts)
        except BaseException:  # The call that is at fault says why.
            return
        for (_, holder), call in zip(members, calls, strict=True):
            yield from performer.drop(holder, call[4] or ())
        _, name, (_, *others), kwargs, _, modes = calls[0]
        modes = performer.modes_for(modes)
        joined = [None, name, (whole, *others), kwargs, (), modes]
        finish = partial(self._divide, form, counts)
        callers = Callers(exchanges)
        replies, thread = yield from performer.run(CALL, joined, modes, callers, finish)
        callers.waiting = ()
        if not isinstance(replies, list):
            if callers.are_gone or performer.hosted.is_pure(CALL, None, name):
                return
            replies = [replies or _not_divided(name, form)] * len(members)
            self._note_fault(form, form.fault or "raised in a batch, and is stateful", name)
        pieces = rows.split(whole, counts)
        for (exchange, holder), packed, part, piece in zip(
            members, replies, parts, pieces, strict=True
        ):
            if exchange.has_shared_arguments and not isinstance(part, list):
                rows.write_back(piece, part)
            number, _, _, _, caller, task = read_header(exchange.call)
            performer.reply(exchange, number, packed, holder, (caller, task), modes, thread)

    def _learn(self, form: Form, count: int, name: str, box: list[Any]) -> Packed:
        form.learn(box[0], count)
        self._note_fault(form, form.fault, name)
        return self._performer.packer.result(box)

    def _divide(
        self, form: Form, counts: Sequence[int], name: str, box: list[Any]
    ) -> list[Packed] | Packed | None:
        try:
            results = form.divide(box.pop(), counts)
        except Exception as error:  # A GPU reports its errors only as the result is copied.
            return self._performer.packer.error(error)
        self._note_fault(form, form.fault, name)
        pack = self._performer.packer.result
        return results and [pack([results.pop(0)]) for _ in counts]

    def _note_fault(self, form: Form, fault: str, name: str) -> None:
        if fault:
            form.fault = fault
            self._performer.counters.unbatched_reason = f"{name} {fault}"


def _read(exchange: Exchange) -> list[Any]:
    _, length, count, *_ = read_header(exchange.call)
    call = exchange.read_call(length, count, copies_own=True)
    if exchange.has_shared_arguments and isinstance(call[2][0], list):  # Joining copies no item.
        return exchange.read_call(length, count, copies_own=True, copies_shared=True)
    return call


def _not_divided(name: str, form: Form) -> Packed:
    message = f"{name} {form.fault} in a batch, and is not run again since the object is stateful"
    return failure("GeneralFailureError", message)
