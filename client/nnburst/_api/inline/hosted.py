"""An object in this process. Plain code runs in its caller's thread, so a debugger can step in."""

import asyncio
import inspect
import io
import itertools
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

from nnburst_shared.contract.errors import InvalidArgumentError, MissedDeadlineError
from nnburst_shared.objects import hosting
from nnburst_shared.objects.devices import kind_sent, move_module, moved_to, open_device, receiving
from nnburst_shared.objects.members import describe, is_method, special_methods
from nnburst_shared.objects.messages import (
    CALL,
    COPY,
    ENDED,
    GET,
    METHOD,
    RESUME,
    VALUE,
    WITH_REFERENCES,
    Description,
    Reader,
)
from nnburst_shared.objects.operations import OPERATIONS, refuse_changes, wait_for
from nnburst_shared.objects.staying import Survey, is_stream
from nnburst_shared.objects.surroundings import Surroundings
from nnburst_shared.objects.tensors import destination
from nnburst_shared.system import forking
from nnburst_shared.system.clock import seconds_left
from nnburst_shared.system.finalizers import Finalizer

from ..._calls.message_workspace import Reply
from ..._calls.object_caller import Operation
from . import copies
from .turns import OpenStream, Turns

_ASYNC_NAMES = {"__next__": "__anext__", "send": "asend", "throw": "athrow", "close": "aclose"}
_IMMUTABLE = type(None), int, float, complex, str, bytes, tuple, frozenset
_LOOK_SECONDS = 0.02


class Caller:
    """One call's. `nnburst.cancelled` asks it."""

    def __init__(self, of: "InlineObject", reader: Reader, deadline: int | None) -> None:
        self.of, self.reader, self.deadline = id(of), reader, deadline
        self.is_cancelled = self.is_running = False

    def have_left(self) -> bool:
        return self.is_cancelled or not seconds_left(self.deadline)


class Plan(NamedTuple):
    identity: bytes
    label: str
    terms: dict[str, str]
    content: bytes
    keywords: dict[str, Any]
    """Those of `share`."""
    of_arguments: bytes
    """A digest."""


class _Reference(NamedTuple):
    description: Description | None
    """None stands for the object itself."""


class InlineObject:
    def __init__(self, recipe: Any, name: str | None, plan: Plan) -> None:
        """`recipe` has the factory, its args and its kwargs."""
        self.recipe, self.name, self.plan, self.label = recipe, name, plan, plan.label
        self.clients: weakref.WeakSet[object] = weakref.WeakSet()
        self.facts: dict[str, Any] = {}
        self._settings = Surroundings.read(io.BytesIO(plan.content))
        self._built: Any = None
        self._device: Any = None
        self._held: dict[int, Any] = {}
        """Parts and open streams."""
        self._numbers = itertools.count(1)
        self._after_fork()
        forking.watch(self)

    def build(self, caller: Caller) -> None:
        with self._building:
            if self.facts:
                return
            self._device = open_device(self._settings.device) if self._settings.device else None
            try:
                factory, args, kwargs = copies.dump(self.recipe, {})(lambda kept: kept)
                factory = pkgutil.resolve_name(factory) if isinstance(factory, str) else factory
                self._built = self._awaited(factory(*args, **kwargs), caller)
                if self._device:
                    move_module(self._built, self._device)
            except Exception as error:
                self._check_time(caller)
                summary = f"{type(error).__name__}: {error}"
                raise InvalidArgumentError(f"cannot build {self.label!r}: {summary}") from error
            settings = self._settings
            self.facts = describe(self._built, settings) | {
                "concurrency": settings.concurrency,
                "stateful": settings.stateful,
                "max_batch": 1,
            }
            self._check_time(caller)

    def answer(self, operation: Operation, caller: Caller) -> Reply:
        """The arguments must be copies already."""
        kind, address, name, args, _ = operation
        if address and kind == RESUME:
            (stream := self._held[address[0]]).reader = caller.reader
            with _working_for(caller):
                reply: Reply = stream.read(name, *args)
        else:
            with _working_for(caller), self._turns.taken(caller.reader, caller.have_left):
                reply = self._perform(operation, caller)
        self._check_time(caller)
        caller.deadline = None  # A task that it has started may outlast it.
        return reply

    def find(self, address: Any) -> Any:
        return self._held[address[0]] if address else self._built

    def drop(self, number: int) -> None:
        """A finaliser calls this, inside any other call. So the next call closes a stream."""
        if isinstance(held := self._held.pop(number, None), OpenStream):
            held.is_dropped = True

    def _after_fork(self) -> None:
        self._building, self._starting = threading.RLock(), threading.Lock()
        self._turns = Turns(self._settings.concurrency)
        self._loop: asyncio.AbstractEventLoop | None = None

    def _check_time(self, caller: Caller) -> None:
        if caller.have_left():
            raise MissedDeadlineError(f"{self.label!r} did not answer by the deadline")

    def _perform(self, operation: Operation, caller: Caller) -> Reply:
        kind, address, name, args, kwargs = operation
        self._check_time(caller)
        target = self.find(address)
        if self._settings.replicas > 1:
            refuse_changes(self._settings.replicas, kind, target, name)
        sent = kind_sent(args, kwargs) if self._device and kind == CALL else ""
        try:
            if sent and self._device.type == "cuda":  # A new thread has no context yet.
                sys.modules["torch"].cuda.current_stream(self._device).query()
            if sent:
                args, kwargs = moved_to(self._device, (args, kwargs))
            if kind != CALL:
                box = [OPERATIONS[kind](target, name, *args)]
            else:
                method = partial(wait_for, target) if name == "__await__" else getattr(target, name)
                box = [self._awaited(method(*args, **kwargs), caller)]
        except Exception as error:
            return _raising(error)
        if kind == GET and is_method(box[0]):
            return METHOD, inspect.iscoroutinefunction(box[0])
        if kind == COPY:
            return VALUE, copies.dump(box[0], {}, is_result=True)(lambda kept: kept)
        with receiving(sent):
            return self._pack(VALUE, box, target, caller.reader, is_attribute=kind == GET)

    def _step(self, iterator: Any, method: str, *args: Any) -> Reply:
        caller = hosting.callers.get()
        try:
            if hasattr(iterator, "__next__"):
                box = [getattr(iterator, method)(*args)]
            else:
                step = getattr(iterator, _ASYNC_NAMES[method])(*args)
                box = [self._awaited(wait_for(step), caller)]
        except (StopIteration, StopAsyncIteration) as end:
            return self._pack(ENDED, [getattr(end, "value", None)], None, caller.reader)
        except Exception as error:
            is_unclosable = method == "close" and isinstance(error, AttributeError)
            return (ENDED, None) if is_unclosable else _raising(error)
        return (ENDED, None) if method == "close" else self._pack(VALUE, box, None, caller.reader)

    def _pack(
        self, kind: int, box: list[Any], owner: object, reader: Reader, is_attribute: bool = False
    ) -> Reply:
        """Parts stay, by the worker's rules. `box` has the only reference to the result."""
        root = object() if isinstance(self._built, _IMMUTABLE) else self._built
        held = set(map(id, self._held.copy().values()))
        survey = Survey([root, owner], lambda value: id(value) in held)
        staying: dict[int, object] = {id(root): _Reference(None)}

        def keep(value: Any, is_shared: bool) -> None:
            is_read = is_stream(value) and not survey.is_live(value, is_shared)
            self._held[number := next(self._numbers)] = value
            if is_read:
                self._held[number] = stream = OpenStream(partial(self._step, value), reader)
                self._turns.streams.append(stream)
            special = None if is_read else special_methods(type(value))
            described = (number, None), id(value), type(value).__name__, special
            staying[id(value)] = _Reference(described)

        leaves = [leaf for leaf in survey.leaves(box) if leaf[0] is not root]
        for value, is_shared in leaves:
            if not copies.is_mock(value) and survey.must_stay(value, is_shared, is_attribute):
                keep(value, is_shared)
        try:
            load = copies.dump(box[0], staying, is_result=True)
        except Exception:
            for value, is_shared in leaves:
                try:
                    copies.dump(value, staying, is_result=True)
                except Exception:
                    keep(value, is_shared)
            load = copies.dump(box[0], staying, is_result=True)
        return kind + WITH_REFERENCES, partial(_load, load, destination.get())

    def _awaited(self, value: Any, caller: Caller) -> Any:
        """Coroutines run on a loop of the object's own, since it may be tied to one."""
        if not inspect.iscoroutine(value):
            return value
        with self._starting:
            if not self._loop:
                self._loop = loop = asyncio.new_event_loop()
                threading.Thread(target=_run, args=[loop], name="nnburst", daemon=True).start()
                Finalizer(self, loop.call_soon_threadsafe, loop.stop)
        future = asyncio.run_coroutine_threadsafe(value, self._loop)
        try:
            while not wait([future], _LOOK_SECONDS).done:
                self._check_time(caller)
            return future.result()
        finally:
            future.cancel()


@contextmanager
def _working_for(caller: Caller) -> Iterator[None]:
    token, caller.is_running = hosting.callers.set(caller), True
    try:
        yield
    finally:
        caller.is_running = False
        hosting.callers.reset(token)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # It ends the tasks that are left.
        runner.get_loop().run_forever()


def _load(load: copies.Load, sent: str, refer: Callable[[Description | None], Any]) -> Any:
    with receiving(sent):
        return load(lambda kept: refer(kept.description) if type(kept) is _Reference else kept)


def _raising(error: Exception) -> Reply:
    """The error itself, with the traceback that a debugger needs."""

    def throw(refer: object) -> NoReturn:
        raise error

    return VALUE + WITH_REFERENCES, throw
