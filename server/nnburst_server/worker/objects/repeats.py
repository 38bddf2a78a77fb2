"""The short way for batches whose calls repeat earlier ones, in all but the values of their rows.

Such a message is neither unpickled nor answered with a new pickle, and the C loop does the rest.
Only pure calls go this way. So whatever is unusual about a batch, it can be left to batches.py.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from time import monotonic
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnburst_shared.contract.types import Array
from nnburst_shared.objects import messages
from nnburst_shared.objects.messages import BODY_AT, CALL, ENTRY, HEADER, ONLY_COPIED, VALUE
from nnburst_shared.objects.nesting import Folded
from nnburst_shared.objects.pickling import ValuePickler

from ... import native
from ...native import DECLINED, LATER, RAN
from ..loop.batcher import NativeBatcher
from . import forks
from .exchange import Exchange, read_header
from .forms import Form, Result
from .row_calls import RowCall

if TYPE_CHECKING:
    from .batches import Batches
    from .transfers import Download

# A caller whose shapes vary would keep leaving the loop's batches.
_CALLS_IN_A_ROW = 3
_NUMBER_BYTES, _SIZES = 8, slice(8, 24)
_IMMUTABLE = bool, int, float, str, bytes, type, FunctionType


class Repeat:
    """What is known of one request's calls. Change it only while Python has its call."""

    call: RowCall
    """Its leaves are views of the caller's memory."""
    form: Form

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.fields = native.RepeatFields(owner=id(self), known_at=HEADER.size)
        self.rows = 0
        self._message, self._times = b"", 0
        self._reply = b""
        self._targets: list[Array] = []
        self._bytes = 0

    @property
    def is_posted(self) -> bool:
        return bool(self.rows) and self._posted() == self._message

    def note_call(self) -> None:
        """For each call on rows that Python runs."""
        if (message := self._posted()) == self._message:
            self._times += 1
        else:
            self.forget()
            self._message, self._times = message, 1

    def learn(self, call: RowCall, form: Form, result: Result) -> None:
        """After a batch that has worked."""
        exchange, memory = self.exchange, self.exchange.reply_room
        if self.rows or self._times < _CALLS_IN_A_ROW or not _is_read_in_place(call, exchange):
            return
        rows = exchange.key.rows
        pickler, leaves = (
            ValuePickler(),
            [np.empty_like(leaf[:rows], order="C") for leaf in result.leaves],
        )
        pickler.apart = leaves
        pickled, buffers = pickler.dumps(Folded(result.outline, leaves))
        places, end = list(map(messages.place_in_message, buffers)), BODY_AT + len(pickled)
        size = messages.message_size(pickled, buffers, places)
        if len(buffers) != len(leaves) or size > len(memory):
            return
        reply = bytearray(size)
        HEADER.pack_into(reply, 0, 0, len(pickled), len(buffers), VALUE, 0, 0)
        reply[BODY_AT:end] = pickled
        messages.write_buffers(memoryview(reply), end, buffers, places)
        table = zip(messages.read_table(memoryview(reply), end, len(leaves)), leaves, strict=True)
        self._targets = [np.ndarray(a.shape, a.dtype, memory, at) for (_, at, _), a in table]
        self._reply = bytes(reply[_NUMBER_BYTES : end + ENTRY.size * len(leaves)])
        self._bytes = sum(array.nbytes for array in (*leaves, *call.leaves))
        self.call, self.form, fields = call, form, self.fields
        fields.sizes[:], fields.kind = exchange.call[_SIZES], id(form)
        fields.known = known = self._message[_SIZES.stop - _SIZES.start :]
        fields.known_bytes, fields.rows, self.rows = len(known), rows, rows

    def forget(self) -> None:
        self.fields.rows = self.rows = self._times = 0

    def answer(self, leaves: Sequence[Array], start: int) -> int:
        """Returns the bytes that the call has moved."""
        exchange, rows = self.exchange, slice(start, start + self.rows)
        memory = exchange.reply_room
        memory[:_NUMBER_BYTES] = exchange.call[:_NUMBER_BYTES]
        memory[_NUMBER_BYTES : _NUMBER_BYTES + len(self._reply)] = self._reply
        for target, leaf in zip(self._targets, leaves, strict=True):
            target[...] = leaf[rows]
        return self._bytes

    def _posted(self) -> bytes:
        """Without its number, its caller and its buffers."""
        _, length, count, *_ = read_header(call := self.exchange.call)
        return b"".join((call[_SIZES], call[HEADER.size : BODY_AT + length + ENTRY.size * count]))


class _Started(NamedTuple):
    members: list[Repeat]
    download: "Download"


class RepeatRunner:
    def __init__(self, batches: "Batches", batcher: NativeBatcher) -> None:
        self._batches, self._batcher = batches, batcher
        self._runner, self._transfers = batches.runner, batches.transfers
        self._turns, self._counters = self._runner.performer.turns, self._runner.performer.counters
        self._started: deque[_Started] = deque()
        self._repeats: weakref.WeakValueDictionary[int, Repeat] = weakref.WeakValueDictionary()
        batches.on_result = self._learn
        self._callbacks = native.START_REPEATS(self._start), native.COLLECT_REPEATS(self._collect)

    def repeat_of(self, exchange: Exchange) -> Repeat:
        self._repeats[id(exchange)] = repeat = Repeat(exchange)
        repeat.fields.start, repeat.fields.collect = self._callbacks
        return repeat

    def _learn(
        self, exchanges: Sequence[Exchange], calls: Sequence[RowCall], form: Form, result: Result
    ) -> None:
        hosted, name = self._runner.performer.hosted, calls[0].name
        if name in hosted.facts["coroutines"] or not hosted.is_pure(CALL, None, name):
            return
        if all(type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" for leaf in result.leaves):
            for exchange, call in zip(exchanges, calls, strict=True):
                self._repeats[id(exchange)].learn(call, form, result)

    def _start(self, owners: Any, count: int) -> int:
        members: list[Repeat] = owners[:count]
        turns, form = self._turns, members[0].form
        if turns.calls or turns.streams or turns.waiting or turns.bulk_calls:
            return DECLINED
        can_divide = count == 1 or form.can_tell(sum([member.rows for member in members]))
        if not (can_divide and turns.presence.try_hold()):
            return DECLINED
        try:
            outcome = DECLINED if form.fault else self._run(members)
        except BaseException:  # The loop would take it for a success.
            outcome = DECLINED
        return outcome if outcome == LATER else self._end(members, outcome)

    def _collect(self, may_wait: int) -> int:
        """For the oldest batch that `_start` has left for LATER."""
        members, download = self._started[0]
        assert self._transfers
        if not (may_wait or self._transfers.has_arrived(download)):
            return LATER
        self._started.popleft()
        try:
            outcome = self._answer(members, self._transfers.take(download))
        except BaseException:
            outcome = DECLINED
        return self._end(members, outcome)

    def _run(self, members: list[Repeat]) -> int:
        began, transfers = monotonic(), self._transfers
        calls, exchanges = [m.call for m in members], [m.exchange for m in members]
        whole = self._batches.join(calls, exchanges, ())
        finish: Any = transfers.download if transfers else lambda _, box: box
        running = self._runner.run(calls[0], whole, exchanges, finish)
        try:
            next(running)
        except StopIteration as end:
            forks.end_if_child()
            outcome = end.value[0]
        else:  # It has returned a coroutine.
            running.close()
            return DECLINED
        if not transfers:
            return self._answer(members, outcome if type(outcome) is list else None)
        if not hasattr(outcome, "done"):
            return DECLINED
        if transfers.should_overlap(began):
            self._batcher.set_lingering(0.0)
            self._started.append(_Started(members, outcome))
            return LATER
        self._batcher.set_lingering(transfers.linger_seconds)
        return self._answer(members, transfers.take(outcome))

    def _answer(self, members: list[Repeat], box: list[Any] | None) -> int:
        rows = sum([member.rows for member in members])
        if not (box and (result := members[0].form.check(box.pop(), rows, ()))):
            return DECLINED
        start = moved = 0
        for member in members:
            moved += member.answer(result.leaves, start)
            start += member.rows
        self._counters.bytes_copied += moved
        return RAN

    def _end(self, members: list[Repeat], outcome: int) -> int:
        self._turns.presence.release()
        for member in members if outcome != RAN else ():
            member.forget()
        return outcome


def _is_read_in_place(call: RowCall, exchange: Exchange) -> bool:
    if exchange.key.state != ONLY_COPIED or exchange.has_shared_arguments or call.dropped:
        return False
    message = np.frombuffer(exchange.call, np.uint8)
    # The object gets the same other arguments in every batch, so it must be unable to change them.
    _, _, (_, outlines, _, _, args, _), kwargs, *_ = call.fields
    is_fixed = _is_immutable((*outlines, *args, *kwargs.values()))
    return is_fixed and all(np.may_share_memory(leaf, message) for leaf in call.leaves)


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, _IMMUTABLE)
