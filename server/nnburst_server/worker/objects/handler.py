"""Answers the calls of a shared object, alone or in batches."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects import messages
from nnburst_shared.objects.messages import CALL, PAGE, RAISED, VALUE
from nnburst_shared.objects.occupancy import RUNNING

from ... import control
from ..handling.handler import Call, ClientState, Handler
from ..handling.request import Request, RequestSource
from ..loop.request import NativeRun
from . import rows
from .exchange import Exchange
from .hosted import HostedObject, Streams

_MOST_UNBATCHED_KINDS = 64


class ObjectRequest(Request):
    def __init__(self, source: RequestSource, hosted: HostedObject, streams: Streams) -> None:
        super().__init__(source, hosted.counters)
        if self.uses_buffers or not self.checked.outputs:
            raise InvalidArgumentError("a call of an object needs its reply, and no driver buffer")
        call, pages, *pools = map(self._region, self.checked.inputs)
        room, size = self._region(self.checked.outputs[0]), len(pages) * PAGE
        if fits := size <= len(room):
            self.in_place_result = self._describe([(len(pages), PAGE)], [size])
        self.exchange = Exchange(hosted, streams, call, room[: size if fits else 0], pools)


ObjectCall = Call[ObjectRequest]


class ObjectHandler(Handler[ObjectRequest]):
    engine: HostedObject

    def __init__(
        self,
        command: control.LoadModel,
        hosted: HostedObject,
        run_between_calls: Callable[[Callable[[], None]], None],
    ) -> None:
        interface = messages.INTERFACE._replace(engine_json=hosted.facts)
        super().__init__(command.model, interface, hosted.counters)
        self.engine, self.run_between_calls = hosted, run_between_calls
        if command.options.max_batch > 1:
            self.batch_rows, self.batches_at_once = command.options.max_batch, 1
        self._unbatched: deque[Hashable] = deque(maxlen=_MOST_UNBATCHED_KINDS)
        """The kinds of call whose results could not be divided."""

    def open(self, earlier: ClientState | None) -> ClientState:
        return _ObjectClient(self)

    def batch_key(self, call: ObjectCall) -> tuple[Hashable, int] | None:
        kind, count = call.request.exchange.read_batch_key()
        return (kind, count) if count and kind not in self._unbatched else None

    def execute(self, calls: Sequence[ObjectCall]) -> None:
        if len(calls) > 1:
            calls = [call for call in calls if _is_wanted(call)]
        if len(calls) > 1 and not self._run_together(calls):
            for call in calls:
                call.run_apart()
            return
        if calls and self.batches_at_once:
            self.counters.count_batches(len(calls))
        for call in calls:
            try:
                call.start()
                result = call.store(call.request.exchange.answer())
            except Exception as error:
                call.fail(error)
            else:
                call.reply(result)

    def native(self, call: ObjectCall) -> NativeRun | None:
        return call.request.exchange.native_run()

    def obey(self, command: control.ModelCommand) -> object:
        # A made-up call could change the object.
        return None if isinstance(command, control.Warm) else super().obey(command)

    def _run_together(self, calls: Sequence[ObjectCall]) -> bool:
        """If it returns True, each exchange has its reply."""
        exchanges, occupancy = [call.request.exchange for call in calls], self.engine.occupancy
        if occupancy:
            occupancy.take(RUNNING)
        try:
            return self._write_replies(exchanges, calls[0].batch_kind)
        finally:
            for exchange in exchanges:
                exchange.give_back()
            if occupancy:
                occupancy.drop(RUNNING)

    def _write_replies(self, exchanges: Sequence[Exchange], batch_kind: Hashable) -> bool:
        calls = [exchange.read_call(may_run_again=True) for exchange in exchanges]
        name, (_, *others), kwargs, _ = calls[0]
        parts = [args[0] for _, args, _, _ in calls]
        whole = name, (rows.join(parts), *others), kwargs, ()
        errors = self.counters.errors
        kind, result = self.engine.perform(CALL, 0, whole, {})
        self.counters.errors = errors  # Each call runs again, and counts its own.
        if kind != VALUE or (results := rows.divide(result, list(map(len, parts)))) is None:
            if kind != RAISED:
                self._unbatched.append(batch_kind)
                self.counters.unbatched_reason = f"{name} gave no result for each row"
            return False
        for exchange, part in zip(exchanges, results, strict=True):
            exchange.write_reply((VALUE, part), name)
        return True


class _ObjectClient(ClientState):
    """The object is the same for all clients. Each has its own streams."""

    handler: ObjectHandler

    def __init__(self, handler: ObjectHandler) -> None:
        self.handler = handler
        self._streams: Streams = {}

    @property
    def is_irreplaceable(self) -> bool:
        return bool(self._streams)

    def bind(self, source: RequestSource) -> ObjectRequest:
        return ObjectRequest(source, self.handler.engine, self._streams)

    def close(self) -> None:
        self.handler.run_between_calls(self._close_streams)

    def _close_streams(self) -> None:
        while self._streams:
            self.handler.engine.close_stream(self._streams.popitem()[1])


def _is_wanted(call: ObjectCall) -> bool:
    try:
        call.check_wanted()
    except Exception as error:
        call.fail(error)
        return False
    return True
