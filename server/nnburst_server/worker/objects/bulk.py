"""Runs a large pure call in pieces, so that no other call waits long behind it."""

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from nnburst_shared.objects.messages import CALL
from nnburst_shared.objects.nesting import Folded, is_table

from . import rows
from .forms import Result
from .lanes import Flow, Wait
from .pieces import Pieces
from .row_calls import Member, RowCall, RowRunner


def answer_in_pieces(runner: RowRunner, member: Member, pause: Wait) -> Flow[None]:
    """If it leaves the member without a reply, the call is to run whole."""
    try:
        yield from _answer(runner, member, pause)
    finally:
        member.exchange.give_back()


def _answer(runner: RowRunner, member: Member, pause: Wait) -> Flow[None]:
    exchange, performer = member.exchange, runner.performer
    form, pace = runner.kind_of(exchange)
    try:
        call = RowCall.read(exchange)
        if Pieces(call.leaves, pace, keeps_order=True).is_one:
            return
        if is_shared := exchange.has_shared_arguments:
            call = RowCall.read(exchange, copies_shared=True)
    except BaseException:  # The call says why when it runs whole.
        return
    if not performer.hosted.is_pure(CALL, None, call.name):
        return
    yield from performer.drop(member.holder, call.dropped or ())
    # Writes must reach shared rows, and a table's labels would show another order.
    pieces = Pieces(call.leaves, pace, is_shared or any(map(is_table, call.leaves)))
    results: list[Sequence[Any]] = []

    def finish(count: int, weight: int, began: float, name: str, box: list[Any]) -> Result | None:
        pace.note(count, weight, monotonic() - began, is_piece=True)
        return form.learn(box.pop(), count, call.lengths)

    for leaves, weight in pieces:
        if results:
            yield pause
        if exchange.has_given_up():
            return
        own = leaves if is_shared else list(map(rows.copy, leaves))
        timed = partial(finish, len(own[0]), weight, monotonic())
        result, _ = yield from runner.run(call, own, [exchange], timed)
        if type(result) is not Result:
            return
        results.append(list(map(rows.copy, result.leaves)))  # The next call may overwrite them.
    if len(form.counts) > 1:
        packed = performer.packer.result([Folded(result.outline, pieces.join(results))])
        runner.reply(member, call, packed, None)
