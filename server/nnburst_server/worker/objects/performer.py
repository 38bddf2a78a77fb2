"""Takes a call from its message to its reply: on the main thread, on another, or on the loop."""

import inspect
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import StateLostError
from nnburst_shared.objects.gpu_rooms import at_hand
from nnburst_shared.objects.members import is_method
from nnburst_shared.objects.messages import (
    CALL,
    CALL_ON_ROWS,
    COPY,
    FAILED,
    GET,
    METHOD,
    NOTHING,
    RAISED,
    RESUME,
    VALUE,
    Address,
    Reader,
)
from nnburst_shared.objects.modes import Modes, current_modes
from nnburst_shared.objects.nesting import unfold_call

from ...control.running_calls import STREAM_ITEM, pack_method
from ...statistics.counters import Counters
from .callers import Callers
from .exchange import Exchange, read_header
from .holdings import Held, Holder
from .hosted import HostedObject
from .lanes import Flow, Lanes, ThreadLane, drive, leave_native_loop
from .packing import Packed, Packer, failure, given_up, plain
from .streams import Stream, is_async, is_last
from .torch_modes import ModeScope, merge
from .turns import Turns

T = TypeVar("T")
Finish = Callable[[str, list[Any]], T]
"""Gets the method's name, and a list with the only reference to its result. It must not raise."""
Watch = Callable[[Exchange, list[Any]], Finish[Packed]]
"""Sees a CALL_ON_ROWS before it runs."""


class Performer:
    def __init__(self, hosted: HostedObject, lanes: Lanes, counters: Counters) -> None:
        settings = hosted.settings
        self.hosted, self.lanes, self.counters = hosted, lanes, counters
        self.packer = Packer(hosted.built, hosted.holdings.is_held)
        self.turns = Turns(settings.concurrency, lanes, hosted.page.name, settings.replicas > 1)
        self.uses_threads = settings.concurrency > 1
        # Other threads start without what the building has set, such as `set_grad_enabled(False)`.
        self._own_modes = current_modes() if self.uses_threads else None

    def answer(self, exchange: Exchange, holder: Holder, watch: Watch | None = None) -> Flow[None]:
        """Leaves the reply in the exchange."""
        _, length, count, kind, caller, task = read_header(exchange.call)
        thread, modes, finish, callers = None, None, None, Callers((exchange,))
        try:
            try:
                call = exchange.read_call(length, count)
                if kind == CALL_ON_ROWS:
                    kind, finish = CALL, watch and watch(exchange, call)
                    unfold_call(call)
            except BaseException as error:
                packed = _unreadable(error)
            else:
                callers.directory = call[6]
                exchange.shown_method[:] = STREAM_ITEM if kind == RESUME else pack_method(call[1])
                if call[4]:
                    yield from self.drop(holder, call[4])
                modes = self.modes_for(call[5]) if self._own_modes else call[5]
                if kind == RESUME:
                    packed = yield from self._resume(holder, call, (caller, task), modes, callers)
                elif kind == NOTHING:
                    packed = plain(VALUE)
                else:
                    packed, thread = yield from self.run(kind, call, modes, callers, finish)
                del call
            self.reply(exchange, packed, holder, modes, callers.directory, thread)
            del packed
        finally:
            callers.waiting = ()
            if exchange.has_borrowed:
                exchange.give_back()

    def run(
        self, kind: int, call: list[Any], modes: Modes, callers: Callers, finish: Finish[T] | None
    ) -> Flow[tuple[T | Packed, ThreadLane | None]]:
        """Also returns the thread that it ran on. It empties `call`, to let go of the arguments."""
        thread, turns = None, self.turns
        turns.count_call(1)
        try:
            if self.uses_threads and (call[0] or call[1] not in self.hosted.facts["coroutines"]):
                if not (thread := self._new_thread()):
                    return _NO_THREAD, None
                attempt = partial(self._attempt, kind, call, modes, callers, finish)
                outcome = yield thread.run(attempt)
            else:
                outcome = self._attempt(kind, call, modes, callers, finish)
        finally:
            turns.count_call(-1)
        if type(outcome) is not _Awaited:
            return outcome, thread
        thread = None
        try:
            yield leave_native_loop
        except GeneratorExit:
            outcome.coroutine.close()
            raise
        turns.count_call(1)
        lane = self.lanes.task()
        packed = yield lane.run(partial(self._await, outcome, modes, callers))
        turns.count_call(-1)
        return packed, None

    def modes_for(self, callers: Modes) -> Modes:
        return merge(self._own_modes, callers)

    def reply(
        self,
        exchange: Exchange,
        packed: Packed,
        holder: Holder,
        modes: Modes,
        directory: str,
        thread: ThreadLane | None,
    ) -> None:
        number = read_header(exchange.call)[0]
        if packed[3]:
            packed = self._hold(packed, exchange, holder, modes, directory, thread)
        if packed[0] in (RAISED, FAILED):
            self.counters.errors += 1
            if self.hosted.placement:
                self.hosted.placement.exit_if_broken()
        exchange.write_reply(number, packed)

    def drop(self, holder: Holder, dropped: Sequence[int]) -> Flow[None]:
        """With one turn, a stream is closed before anything else runs."""
        for number in holder.numbers_in(dropped):
            if (held := holder.held.get(number)) and held.is_stream:
                if self.uses_threads:
                    drive(held.value.close())
                else:
                    yield leave_native_loop  # A flow that it left unfinished would keep the mark.
                    with self.lanes.table.abandoned_work():
                        yield from held.value.close()
            self.hosted.holdings.remove(number)

    def _attempt(
        self, kind: int, call: list[Any], modes: Modes, callers: Callers, finish: Finish[Any] | None
    ) -> Any:
        """Returns what `finish` does, a packed result or error, or a coroutine to await."""
        address, name, args, kwargs, _, _, _, room = call
        call.clear()
        callers.enter()
        hosted = self.hosted
        try:
            target = hosted.find(address) if address else hosted.built
            if modes:
                box = [_run_under(modes, hosted.perform, kind, address, target, name, args, kwargs)]
            else:
                box = [hosted.perform(kind, address, target, name, args, kwargs)]
        except BaseException as error:
            return given_up() if callers.are_gone else self.packer.error(error)
        del args, kwargs
        if callers.are_gone:
            return given_up()
        owner = target if address else None
        if kind != CALL:
            return self._pack_reading(box, kind, address, owner, name)
        if type(box[0]) is CoroutineType:
            pack = partial(finish, name) if finish else partial(self.packer.result, owner=owner)
            return _Awaited(box[0], pack)
        if room:
            at_hand.set(room)
        packed = finish(name, box) if finish else self.packer.result(box, owner)
        if room:
            at_hand.set(None)
        return packed

    async def _await(self, awaited: "_Awaited", modes: Modes, callers: Callers) -> Any:
        scope = ModeScope(modes)
        callers.enter()
        try:
            with self.lanes.canceller.watching(callers):
                box = [await scope.wait_for(awaited.coroutine)]
        except BaseException as error:
            return given_up() if callers.are_gone else self.packer.error(error)
        finally:
            scope.close()
        return given_up() if callers.are_gone else awaited.finish(box)

    def _pack_reading(
        self, box: list[Any], kind: int, address: Address | None, owner: object, name: str
    ) -> Packed:
        if kind == COPY:
            return self.packer.copy(box)
        if kind != GET:
            return self.packer.result(box)
        if is_method(box[0]):
            return plain(METHOD, inspect.iscoroutinefunction(box[0]))
        path = address[1] if address else ()
        return self.packer.result(box, owner, attribute=(None if path is None else (*path, name),))

    def _resume(
        self, holder: Holder, call: list[Any], reader: Reader, modes: Modes, callers: Callers
    ) -> Flow[Packed]:
        (number, _), method, args, *_ = call
        if not (held := holder.held.get(number)):
            message = "the stream has gone with its worker, or was opened before fork()"
            return failure("StateLostError", message)
        packed: Packed = yield from held.value.read(method, args, reader, modes, callers)
        if is_last(packed):
            self.hosted.holdings.remove(number)
        return given_up() if callers.are_gone else packed

    def _hold(
        self,
        packed: Packed,
        exchange: Exchange,
        holder: Holder,
        modes: Modes,
        directory: str,
        thread: ThreadLane | None,
    ) -> Packed:
        """Keeps the parts and streams that a reply refers to."""
        call, _, _, _, caller, task = read_header(exchange.call)
        iterators = [staying.value for staying in packed[3] if staying.is_stream]
        if holder.streams + len(iterators) > limits.STREAMS_PER_CLIENT:
            message = f"a client may have {limits.STREAMS_PER_CLIENT} open streams; close some"
            return failure("ResourceExhaustedError", message)
        needs_thread = self.uses_threads and not all(map(is_async, iterators))
        if needs_thread and not (thread := thread or self._new_thread()):
            return _NO_THREAD
        for number, value, is_stream, has_path in () if holder.has_gone else packed[3]:
            if is_stream:
                helpers = thread, self.lanes, self.packer, self.turns.end_stream
                value = Stream(value, holder, (caller, task), modes, directory, *helpers)
                self.turns.add_stream(value, bytes(exchange.shown_method))
            self.hosted.holdings.add(number, Held(value, is_stream, has_path, holder, call))
        return packed

    def _new_thread(self) -> ThreadLane | None:
        try:
            return self.lanes.thread()
        except RuntimeError:
            return None


class _Awaited:
    def __init__(self, coroutine: Coroutine[Any, Any, Any], finish: Callable[..., Any]) -> None:
        self.coroutine, self.finish = coroutine, finish


_NO_THREAD = failure(
    "ResourceExhaustedError", "the worker cannot start another thread; lower `concurrency`"
)


def _run_under(modes: Modes, work: Callable[..., Any], *args: Any) -> Any:
    scope = ModeScope(modes)
    try:
        return scope.run(partial(work, *args))
    finally:
        scope.close()


def _unreadable(error: BaseException) -> Packed:
    if isinstance(error, StateLostError):  # An argument is a part that has gone.
        return failure("StateLostError", str(error))
    return failure("InvalidArgumentError", f"the worker cannot unpickle an argument: {error!r}")
