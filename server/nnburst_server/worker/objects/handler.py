"""Answers the calls of a shared object, alone or in batches."""

import ctypes
import json
import weakref
from collections.abc import Hashable, Sequence

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects import messages
from nnburst_shared.objects.messages import PAGE
from nnburst_shared.objects.status_page import CALL_TIMEOUT_NS

from ... import control
from ...native import DECLINED, ENGINE, RAN, NativeCall
from ...statistics.counters import Counters
from ..handling.handler import Call, ClientState, Handler
from ..handling.request import Request, RequestSource
from ..loop.request import NativeRun
from .batches import Batches
from .exchange import Exchange, read_header
from .holdings import Holder
from .hosted import HostedObject
from .lanes import Flow, Lanes, drive
from .performer import Performer

# The object may start threads at any time, and they must not inherit a pinned core.
_USES_THREADS = ctypes.c_int64(1)


class ObjectRequest(Request):
    def __init__(self, source: RequestSource, performer: Performer, holder: Holder) -> None:
        super().__init__(source, performer.counters)
        if self.uses_buffers or not self.checked.outputs:
            raise InvalidArgumentError("a call of an object needs its reply, and no driver buffer")
        call, pages, *pools = map(self._region, self.checked.inputs)
        room, size = self._region(self.checked.outputs[0]), len(pages) * PAGE
        if fits := size <= len(room):
            self.in_place_result = self._describe([(len(pages), PAGE)], [size])
        self.exchange = Exchange(self.counters, call, room[: size if fits else 0], pools)
        self.holder = holder
        self.was_in_place = False
        self.in_native_loop = _NativeAnswers(self.exchange, holder, performer)


class _NativeAnswers:
    """The native loop's engine. It answers what needs no waiting, and hands Python the rest."""

    def __init__(self, exchange: Exchange, holder: Holder, performer: Performer) -> None:
        self._exchange, self._holder, self._performer = exchange, holder, performer
        self._unfinished: tuple[int, Flow[None]] | None = None

    def __call__(self, request: int, executor: int) -> int:
        exchange, turns = self._exchange, self._performer.turns
        if turns.streams or turns.calls or turns.waiting:
            _, _, _, kind, thread, task = read_header(exchange.call)
            if turns.waiting or not turns.is_free_for(kind, (thread, task)):
                return DECLINED
        flow, self._unfinished = self._performer.answer(exchange, self._holder), None
        try:
            if not next(flow, None):
                return RAN if exchange.overflow is None else DECLINED
        except BaseException as error:  # The loop would take it for a success.
            flow = _failing(error)
        self._unfinished = read_header(exchange.call)[0], flow
        return DECLINED

    def take_unfinished(self) -> Flow[None] | None:
        """The rest of the posted call, if the loop has begun it."""
        (number, flow), self._unfinished = self._unfinished or (-1, None), None
        return flow if number == read_header(self._exchange.call)[0] else None


ObjectCall = Call[ObjectRequest]


class ObjectHandler(Handler[ObjectRequest]):
    engine: HostedObject
    takes_turns = True

    def __init__(
        self, command: control.LoadModel, hosted: HostedObject, lanes: Lanes, counters: Counters
    ) -> None:
        interface = messages.INTERFACE._replace(engine_json=json.dumps(hosted.facts))
        super().__init__(command.model, interface, counters)
        self.engine = hosted
        self.performer = Performer(hosted, lanes, self.counters)
        self._batches = Batches(self.performer)
        if command.options.max_batch > 1:
            self.batch_rows = command.options.max_batch
            # With threads, only the turns limit them.
            self.batches_at_once = limits.BURSTS_PER_WORKER if self.performer.uses_threads else 1

    @property
    def is_irreplaceable(self) -> bool:  # type: ignore[override]
        return self.engine.has_changed

    def open(self, earlier: ClientState | None) -> ClientState:
        return _ObjectClient(self)

    def admits(self, call: ObjectCall) -> bool:
        exchange, turns = call.request.exchange, self.performer.turns
        number, _, _, kind, thread, task = read_header(exchange.call)
        is_free = turns.is_free_for(kind, (thread, task)) or exchange.answered == number
        if is_free or not _is_wanted(call):
            return True
        turns.note_waiting(call)
        return False

    def batch_key(self, call: ObjectCall) -> tuple[Hashable, int] | None:
        kind, count = call.request.exchange.read_batch_key()
        return (kind, count) if count and not self._batches.form_of(kind).fault else None

    def execute(self, calls: Sequence[ObjectCall]) -> None:
        self.performer.turns.waiting.difference_update(calls)
        for call in calls:
            call.request.exchange.burst = weakref.ref(call.burst)
        drive(self._answer(list(calls)))

    def native(self, call: ObjectCall) -> NativeRun | None:
        if self.performer.uses_threads or not call.request.was_in_place:
            return None
        engine = ENGINE(call.request.in_native_loop.__call__)
        native = NativeCall(engine, _USES_THREADS, _USES_THREADS, messages.INTERFACE)
        return NativeRun(native, counts_bytes=False)

    def obey(self, command: control.ModelCommand) -> object:
        if isinstance(command, control.SetCallTimeout):
            seconds = command.seconds
            self.engine.page.words[CALL_TIMEOUT_NS] = -1 if seconds is None else int(seconds * 1e9)
            return None
        # A made-up call could change the object.
        return None if isinstance(command, control.Warm) else super().obey(command)

    def _answer(self, calls: list[ObjectCall]) -> Flow[None]:
        while len(calls) > 1:
            ready = [call for call in calls if self._may_join(call)]
            if len(ready) == len(calls):
                break
            # The others run first, since they teach what the result of a batch must look like.
            calls.remove(lone := next(call for call in calls if call not in ready))
            yield from self._answer_one(lone)
        if len(calls) > 1:
            members = [(call.request.exchange, call.request.holder) for call in calls]
            try:
                yield from self._batches.answer_together(members)
            except Exception as error:
                for call in calls:
                    call.fail(error)
                return
            if _has_reply(calls[0]):
                self.counters.count_batches(len(calls))
        for call in calls:
            yield from self._answer_one(call)

    def _may_join(self, call: ObjectCall) -> bool:
        kind, count = call.request.exchange.read_batch_key()
        return self._batches.form_of(kind).allows(count) and _is_wanted(call)

    def _answer_one(self, call: ObjectCall) -> Flow[None]:
        request, exchange = call.request, call.request.exchange
        unfinished = request.in_native_loop.take_unfinished()
        try:
            call.start()
            if not _has_reply(call):
                if self.batches_at_once:
                    self.counters.count_batches(1)
                yield from unfinished or self._batches.answer_alone(exchange, request.holder)
            overflow, exchange.overflow = exchange.overflow, None
            request.was_in_place = overflow is None
            result = call.store(None if overflow is None else [overflow])
        except Exception as error:
            call.fail(error)
        else:
            if not _is_wanted(call):  # Nobody will read a stream that it has opened.
                drive(self.performer.drop(request.holder, [-exchange.answered]))
            call.reply(result)


class _ObjectClient(ClientState):
    """One client's view of the shared object. It holds that client's parts and streams."""

    handler: ObjectHandler

    def __init__(self, handler: ObjectHandler) -> None:
        self.handler = handler
        self._holder = Holder()

    @property
    def is_irreplaceable(self) -> bool:
        return not all(held.has_path for held in self._holder.held.copy().values())

    def bind(self, source: RequestSource) -> ObjectRequest:
        return ObjectRequest(source, self.handler.performer, self._holder)

    def close(self) -> None:
        self._holder.has_gone = True
        self.handler.performer.lanes.run_between_calls(self._drop_all)

    def _drop_all(self) -> None:
        drive(self.handler.performer.drop(self._holder, list(self._holder.held)))


def _has_reply(call: ObjectCall) -> bool:
    """The native loop, or a batch, may have answered it."""
    exchange = call.request.exchange
    return bool(exchange.answered == read_header(exchange.call)[0])


def _is_wanted(call: ObjectCall) -> bool:
    try:
        call.check_wanted()
    except Exception:
        return False
    return True


def _failing(error: BaseException) -> Flow[None]:
    yield from ()
    raise RuntimeError(f"the worker could not answer: {error!r}")
