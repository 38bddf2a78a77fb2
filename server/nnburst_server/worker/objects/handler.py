"""Answers the calls of a shared object, alone or in batches."""

import ctypes
import json
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects import messages
from nnburst_shared.objects.messages import CALL, DELETE, GET, NAMES, NOTHING, PAGE, SET
from nnburst_shared.objects.status_page import CALL_TIMEOUT_NS, CLIENTS, HAS_UPDATES

from ... import control, native
from ...backends import RowAxes, gpu_memory
from ...native import ENGINE, NativeCall
from ...statistics.counters import Counters
from ..handling.handler import Call, ClientState, Handler
from ..handling.request import Request, RequestSource
from ..loop.batcher import NativeBatcher
from ..loop.request import NativeRequest, NativeRun
from .batches import Batches
from .bulk import answer_in_pieces
from .exchange import Exchange, read_header
from .holdings import Holder
from .hosted import HostedObject
from .lanes import Flow, Lanes, drive
from .lone_calls import FIRST
from .native_answers import NativeAnswers
from .new_states import StateLoader
from .performer import Performer
from .repeats import RepeatRunner
from .row_calls import Member, RowRunner
from .turns import Pause

T = TypeVar("T")
# The object may start threads at any time, and they must not inherit a pinned core.
_USES_THREADS = ctypes.c_int64(1)


class ObjectRequest(Request):
    def __init__(self, source: RequestSource, handler: "ObjectHandler", holder: Holder) -> None:
        super().__init__(source, (performer := handler.performer).counters)
        if self.uses_buffers or not self.checked.outputs:
            raise InvalidArgumentError("a call of an object needs its reply, and no driver buffer")
        call, pages, *pools = map(self._region, self.checked.inputs)
        if len(call) < messages.BODY_AT:
            raise InvalidArgumentError("a call of an object is shorter than its header")
        room, size = self._region(self.checked.outputs[0]), len(pages) * PAGE
        if fits := size <= len(room):
            self.in_place_result = self._describe([(len(pages), PAGE)], [size])
        self.exchange = Exchange(self.counters, call, room[: size if fits else 0], pools)
        self.member = Member(self.exchange, holder)
        self.was_in_place = False
        self.in_native_loop = NativeAnswers(self.exchange, holder, performer)
        self.repeat = handler.repeats.repeat_of(self.exchange) if handler.repeats else None

    @property
    def in_loop(self) -> NativeRequest | None:
        return None if self.repeat and not self.repeat.is_posted else super().in_loop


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
        self.bursts = 0
        self._is_leaving = False
        self._executing: Sequence[ObjectCall] = ()
        self._states = StateLoader(hosted.built)
        self._rows = RowRunner(self.performer)
        self._batches = Batches(self._rows)
        self._paused: dict[ObjectCall, Callable[[None], None]] = {}
        """The bulk calls that are between two pieces."""
        self._held_back: set[ObjectCall] = set()
        self.repeats: RepeatRunner | None = None
        if command.options.max_batch > 1:
            self.batch_rows = command.options.max_batch
            # With threads, only the turns limit them.
            self.batches_at_once = limits.BURSTS_PER_WORKER if self.performer.uses_threads else 1
            if self._batches.transfers and not self.performer.uses_threads:
                self.batches_at_once, self.shares_device = 2, True
            if native.path() and not (self.performer.uses_threads or hosted.settings.pad):
                self._batch_in_loop()

    @property
    def linger_seconds(self) -> float:  # type: ignore[override]
        transfers = self._batches.transfers
        return transfers.linger_seconds if transfers and self.shares_device else 0.0

    @property
    def is_irreplaceable(self) -> bool:  # type: ignore[override]
        return self.engine.has_changed

    @property
    def has_several_callers(self) -> bool:
        """Each thread or task that calls beside another has a burst of its own."""
        return self.bursts > 1 or self.engine.page.words[CLIENTS] > 1

    def open(self, earlier: ClientState | None) -> ClientState:
        return _ObjectClient(self)

    def admits(self, call: ObjectCall) -> bool:
        exchange, turns = call.request.exchange, self.performer.turns
        number, _, _, kind, thread, task = read_header(exchange.call)
        if turns.bulk_calls and self._must_wait_for_bulk(call, kind) and _is_wanted(call):
            return False
        is_free = turns.is_free_for(kind, (thread, task), call in self._paused)
        if is_free or exchange.answered == number or not _is_wanted(call):
            return True
        turns.note_waiting(call)
        return False

    def batch_key(self, call: ObjectCall) -> tuple[Hashable, int] | None:
        exchange = call.request.exchange
        if not (key := exchange.read_batch_key()).rows or self._rows.kind_of(exchange).form.fault:
            return None
        self._rows.lone_calls.note_arrival(exchange)
        return key[3:], key.rows

    def execute(self, calls: Sequence[ObjectCall]) -> None:
        self.performer.turns.waiting.difference_update(calls)
        if self._is_leaving:
            for call in (call for call in calls if not _has_reply(call)):
                call.turn_away()
            calls = [call for call in calls if _has_reply(call)]
        if self._paused and (go_on := self._paused.pop(calls[0], None)):
            return go_on(None)
        for call in calls:
            (exchange := call.request.exchange).burst = weakref.ref(call.burst)
            exchange.shown_method = call.burst.shown_method
            if call.batch_kind:
                self._rows.lone_calls.note_start(exchange)
                if repeat := call.request.repeat:
                    repeat.note_call()
            elif self.batches_at_once:
                exchange.read_batch_key()
            self._held_back.discard(call)
        self._executing = calls
        try:
            answering = self._answer(list(calls))
            return drive(self._awake(answering, calls[0]) if gpu_memory.of_worker else answering)
        finally:
            self._executing = ()

    def native(self, call: ObjectCall) -> NativeRun | None:
        if repeat := call.request.repeat:
            batching = NativeCall(
                None, repeat.fields, _USES_THREADS, messages.INTERFACE, None, "run_repeats"
            )
            return NativeRun(batching, counts_bytes=False, repeat=repeat)
        if self.performer.uses_threads or not call.request.was_in_place:
            return None
        if (tenant := gpu_memory.of_worker) and tenant.has_memory:  # Python keeps it awake.
            return None
        engine = ENGINE(call.request.in_native_loop.__call__)
        alone = NativeCall(engine, _USES_THREADS, _USES_THREADS, messages.INTERFACE)
        return NativeRun(alone, counts_bytes=False)

    def update_counters(self) -> None:
        super().update_counters()
        if tenant := gpu_memory.of_worker:
            tenant.count_in(self.counters)

    def leave_if(self, may_go: Callable[[], bool], may_wait: bool) -> bool:
        turns = self.performer.turns

        def leave() -> bool:
            self._is_leaving = not (turns.calls or turns.streams or turns.bulk_calls) and may_go()
            if self._is_leaving:
                turns.waiting.add(self)  # So the native loop answers nothing more.
            return self._is_leaving

        return may_go() and self._in_a_pause(leave, lambda: may_wait and not turns.streams)

    def await_pause(self, pause: Pause) -> None:
        """For any thread. It returns at once."""
        self.performer.lanes.run_between_calls(partial(self.performer.turns.pause, pause))

    def obey(self, command: control.ModelCommand) -> object:
        if isinstance(command, control.SetCallTimeout):
            seconds = command.seconds
            self.engine.page.words[CALL_TIMEOUT_NS] = -1 if seconds is None else int(seconds * 1e9)
            return None
        if isinstance(command, control.LoadState):
            self._load_state(command)
            return None
        # A made-up call could change the object.
        return None if isinstance(command, control.Warm) else super().obey(command)

    def _batch_in_loop(self) -> None:
        batcher = NativeBatcher(RowAxes({}, {}), self.batches_at_once, self.shares_device)
        batcher.set_limits(self.batch_rows, trusted_rows=self.batch_rows)
        self.native_batcher, self.repeats = batcher, RepeatRunner(self._batches, batcher)

    def _load_state(self, command: control.LoadState) -> None:
        """In the pause that `await_pause` has brought."""
        if command.offer:
            os.rename(command.offer, command.path)
        presence, placement = self.performer.turns.presence, self.engine.placement
        presence.hold()
        is_in_place = False
        try:
            is_in_place = self._states.load(command.path)
        finally:
            presence.release()
            if placement and not is_in_place:
                placement.forget_graphs()
        self.engine.page.words[HAS_UPDATES] = True

    def _in_a_pause(self, work: Callable[[], T], is_wanted: Callable[[], bool]) -> T:
        """For another thread than the main one."""
        done: Future[T] = Future()

        def attempt() -> None:
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

        self.await_pause(Pause(attempt, is_wanted))
        return done.result()

    def _must_wait_for_bulk(self, call: ObjectCall, kind: int) -> bool:
        """No change may come between two pieces. Nor may new bulk calls keep it out for ever."""
        stateful, key = self.engine.settings.stateful, call.request.exchange.read_batch_key()
        if self.performer.uses_threads or call in self._paused:
            return False
        if kind in (SET, DELETE) or (kind == CALL and not key.method and stateful is not False):
            self._held_back.add(call)
            return True
        return bool(self._held_back) and key.rows > self.batch_rows

    def _awake(self, answering: Flow[None], first: ObjectCall) -> Flow[None]:
        """A mere look at an attribute wakes the object only if it needs the GPU after all."""
        if read_header(first.request.exchange.call)[3] in (GET, NAMES, NOTHING):
            return (yield from answering)
        (presence := self.performer.turns.presence).hold()
        try:
            return (yield from answering)
        finally:
            presence.release()

    def _answer(self, calls: list[ObjectCall]) -> Flow[None]:
        reason = ""
        while len(calls) > 1:
            if not (lone := next((call for call in calls if not self._may_join(call)), None)):
                break
            calls.remove(lone)  # It teaches what the result of a batch must look like.
            yield from self._answer_one(lone, reason := FIRST)
        if len(calls) > 1:
            try:
                reason = yield from self._batches.answer([call.request.member for call in calls])
            except Exception as error:
                for call in calls:
                    call.fail(error)
                return
            if not reason:
                self._rows.lone_calls.note_batch(len(calls))
            for call in calls:  # Those without a reply wait again.
                call.burst.shown_method[0] = 0
        # Such callers are woken at once, and do not poll, which would take a core from the batch.
        is_one_step = len(calls) > 1 and calls[0] in self._executing and all(map(_has_reply, calls))
        for call in calls:
            yield from self._answer_one(call, reason, is_one_step)

    def _may_join(self, call: ObjectCall) -> bool:
        return self._batches.may_join(call.request.exchange) and _is_wanted(call)

    def _answer_bulk(self, call: ObjectCall) -> Flow[None]:
        def pause(go_on: Callable[[None], None]) -> None:
            self._paused[call] = go_on
            call.run_later()

        self.performer.turns.count_bulk_call(1)
        try:
            yield from answer_in_pieces(self._rows, call.request.member, pause)
        finally:
            self.performer.turns.count_bulk_call(-1)
        call.check_wanted()

    def _answer_one(
        self, call: ObjectCall, reason: str, wakes_with_batch: bool = False
    ) -> Flow[None]:
        request, exchange = call.request, call.request.exchange
        unfinished = request.in_native_loop.take_unfinished()
        try:
            call.start()
            if _has_reply(call):
                pass
            elif self.batches_at_once:
                self.counters.count_batches(1)
                if call.batch_kind and exchange.key.rows > self.batch_rows:
                    reason = "had more rows than max_batch"
                    if self.has_several_callers and not self.engine.settings.stateful:
                        yield from self._answer_bulk(call)
                if _has_reply(call):
                    self._rows.lone_calls.count(exchange, "", f"{reason}, and ran in pieces")
                else:
                    yield from self._rows.answer_alone(request.member, reason)
            else:
                yield from unfinished or self.performer.answer(*request.member)
            overflow, exchange.overflow = exchange.overflow, None
            request.was_in_place = overflow is None
            result = call.store(None if overflow is None else [overflow])
        except Exception as error:
            call.fail(error)
        else:
            if not _is_wanted(call):  # Nobody will read a stream that it has opened.
                drive(self.performer.drop(request.member.holder, [-exchange.answered]))
            call.reply(result, wakes_with_batch)


class _ObjectClient(ClientState):
    """One client's view of the shared object. It holds that client's parts and streams."""

    handler: ObjectHandler

    def __init__(self, handler: ObjectHandler) -> None:
        self.handler = handler
        self._holder = Holder()

    @property
    def is_irreplaceable(self) -> bool:
        return not all(held.has_path for held in self._holder.held.copy().values())

    @property
    def is_reading(self) -> bool:
        return self._holder.streams > 0

    def bind(self, source: RequestSource) -> ObjectRequest:
        return ObjectRequest(source, self.handler, self._holder)

    def add_burst(self) -> None:
        self.handler.bursts += 1

    def remove_burst(self) -> None:
        self.handler.bursts -= 1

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
