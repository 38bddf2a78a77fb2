"""What a batch and a call in pieces both do: read rows, run the method on others, and learn."""

from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

from nnburst_shared.objects.messages import CALL, CALL_ON_ROWS, ONLY_COPIED
from nnburst_shared.objects.nesting import is_container, is_table, unfold_call

from ...control.running_calls import pack_method
from .callers import Callers
from .exchange import Exchange, read_header
from .forms import Form, Lengths
from .holdings import Holder
from .lanes import Flow, ThreadLane
from .lone_calls import LoneCalls
from .packing import Packed
from .performer import Finish, Performer
from .pieces import Pace, weights_of

_MOST_KINDS = 1024


class Member(NamedTuple):
    exchange: Exchange
    holder: Holder


class Kind(NamedTuple):
    """What is known of calls that differ only in their rows and padded lengths."""

    form: Form
    pace: Pace


class RowCall:
    """A CALL_ON_ROWS, unpickled."""

    __slots__ = ("directory", "dropped", "fields", "leaves", "modes", "name", "pad_names")

    def __init__(self, fields: list[Any]) -> None:
        self.fields = fields
        _, self.name, args, _, self.dropped, self.modes, directory, _ = fields
        _, _, self.leaves, self.pad_names, _, of_batch = args
        self.directory = of_batch or directory  # The caller may have moved between the two.

    @classmethod
    def read(cls, exchange: Exchange, copies_shared: bool = False) -> "RowCall":
        """The call may run again, so the object must be given only copies of its dense leaves."""
        _, length, count, *_ = read_header(exchange.call)
        is_lent = exchange.key.state == ONLY_COPIED
        call = cls(exchange.read_call(length, count, is_lent, not is_lent, copies_shared))
        if exchange.has_shared_arguments and not (is_lent or copies_shared):
            return cls.read(exchange, copies_shared=True)  # Joining lists copies no item.
        return call

    def is_padded(self, at: int) -> bool:
        leaf = self.leaves[at]
        return bool(self.pad_names[at]) and getattr(leaf, "ndim", 0) > 1 and not is_table(leaf)

    @property
    def lengths(self) -> Lengths:
        padded = filter(self.is_padded, range(len(self.leaves))) if any(self.pad_names) else ()
        return tuple(length for at in padded for length in self.leaves[at].shape[1:])


class RowRunner:
    def __init__(self, performer: Performer) -> None:
        self.performer = performer
        self._batched = performer.hosted.facts["batched"]
        self.lone_calls = LoneCalls(performer.counters, self._batched)
        self._kinds: dict[tuple[Any, ...], Kind] = {}

    def kind_of(self, exchange: Exchange) -> Kind:
        if (key := exchange.key[4:]) not in self._kinds:
            if len(self._kinds) >= _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]
            self._kinds[key] = Kind(Form(), Pace())
        return self._kinds[key]

    def answer_alone(self, member: Member, reason: str) -> Flow[None]:
        exchange = member.exchange
        fault = self.kind_of(exchange).form.fault if exchange.key.rows else ""
        if read_header(exchange.call)[3] in (CALL, CALL_ON_ROWS):
            self.lone_calls.count(exchange, fault, reason)
        return self.performer.answer(*member, None if fault else self.watch)

    def watch(self, exchange: Exchange, fields: list[Any]) -> Finish[Packed]:
        """For a call that is about to run alone. Returns what learns from its result."""
        (form, pace), call, count = self.kind_of(exchange), RowCall(fields), exchange.key.rows
        lengths, weight, began = call.lengths, sum(weights_of(call.leaves)) or count, monotonic()

        def finish(name: str, box: list[Any]) -> Packed:
            pace.note(count, weight, monotonic() - began, is_piece=False)
            form.learn(box[0], count, lengths, is_read=False)
            packed = self.performer.packer.result(box)
            if any(is_container(staying.value) for staying in packed[3]):
                form.fault = "gave a part of the object, and not a new value"
            if name not in self._batched:  # The caller knows an earlier config.
                form.fault = "is not in `batched`"
            if form.fault:
                self.lone_calls.note_fault(exchange.key, form.fault)
            return packed

        return finish

    def run(
        self, call: RowCall, leaves: Sequence[Any], waiting: Sequence[Exchange], finish: Finish[Any]
    ) -> Flow[tuple[Any, ThreadLane | None]]:
        """Runs a call with other leaves, which the object may keep."""
        performer, callers = self.performer, Callers(waiting, call.directory)
        try:
            unfold_call(fields := [*call.fields[:-1], None], leaves)  # A room is one caller's.
        except BaseException as error:
            return performer.packer.error(error), None
        for exchange in waiting:
            exchange.shown_method[:] = pack_method(call.name)
        modes = performer.modes_for(call.modes)
        outcome = yield from performer.run(CALL, fields, modes, callers, finish)
        callers.waiting = ()
        return outcome

    def reply(self, member: Member, call: RowCall, packed: Packed, lane: ThreadLane | None) -> None:
        modes = self.performer.modes_for(call.modes)
        self.performer.reply(member.exchange, packed, member.holder, modes, call.directory, lane)
