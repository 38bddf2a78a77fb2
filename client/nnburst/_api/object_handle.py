"""What stands behind a proxy: the object's replicas, and what is known of its members."""

import weakref
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError, StateLostError
from nnburst_shared.objects import hosting
from nnburst_shared.objects.devices import kind_sent, receiving
from nnburst_shared.objects.fingerprint import pickle_main_by_value
from nnburst_shared.objects.messages import CALL, FAILED, NO_BATCH, BatchKey
from nnburst_shared.system import forking, waiting
from nnburst_shared.system.background import BackgroundJob
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.gpu_sharing import CANNOT_SHARE

from .. import hal
from .._calls.lender import AsyncLimiter, calls_at_once
from .._calls.load_spec import LoadSpec
from .._calls.message_workspace import Reply
from .._calls.object_caller import ObjectCaller, Operation
from .._calls.replica_choice import ReplicaChoice, Replicas
from .._calls.resilient_object import ResilientObject
from .batching import BatchedMethod


class ObjectHandle:
    def __init__(
        self, replicas: Sequence[ResilientObject], timeout: float | None, call_timeout: float | None
    ) -> None:
        pickle_main_by_value()
        self.facts: dict[str, Any] = {}
        """What the worker has told of the object. Empty until that is built."""
        self.timeout, self.call_timeout = timeout, call_timeout
        self.callers = list(map(ObjectCaller, replicas))
        self.only_caller: ObjectCaller | None = None
        """Set if a call needs no choice and no deadline."""
        self.for_readers = AsyncLimiter(limits.STREAMS_PER_CLIENT)
        self._is_named = bool(replicas[0].spec.followed)
        self._replicas = Replicas(replicas)
        self._replaced: weakref.WeakSet[ResilientObject] = weakref.WeakSet()
        """Streams and parts keep them."""
        self._building: BackgroundJob | None
        self._known: hal.PreparedModel | None = None
        self._after_fork()
        forking.watch(self)

    @property
    def label(self) -> str:
        source = self.callers[0].shared.spec.source
        assert isinstance(source, hal.PythonObject | hal.FollowedName)
        return source.label if isinstance(source, hal.PythonObject) else source.name

    @property
    def is_closed(self) -> bool:
        return self.callers[0].shared.closed

    def reduce(self) -> tuple[Any, ...] | None:
        """How to pickle its proxy, unless in the usual way."""
        return None

    def start_building(self) -> None:
        self._building = BackgroundJob(partial(self._prepare, deadline_after(self.timeout)))

    def build(self) -> None:
        """Builds all replicas side by side, or finds them."""
        if hosting.importing == repr(self.label):
            raise InvalidArgumentError(
                f"{self.label} is used while its own worker imports its module; use it in a "
                'function, or under `if __name__ == "__main__":`'
            )
        specs: list[Any] = [caller.shared.spec for caller in self.callers]
        with hal.showing_progress([spec.source for spec in specs], specs[0].address):
            if job := self._building:
                while not job.wait(None):
                    pass
                self._building = None  # After a failure, the next use tries again.
                job.raise_error()
            self._prepare(deadline_after(self.timeout))
        self._adapt()

    def use_facts(self, facts: dict[str, Any]) -> None:
        max_batch, concurrency = facts["max_batch"], facts["concurrency"]
        self._in_any_order = AsyncLimiter(max(calls_at_once(max_batch), concurrency))
        self._in_order = AsyncLimiter(1)
        # Each task that chooses has a descriptor for each replica, so only a few do at once.
        self._choosers = AsyncLimiter(len(self.callers) * max(max_batch, concurrency) + 1)
        is_plain = self.call_timeout is None and not (self._is_named or facts.get("device"))
        if len(self.callers) == 1 and is_plain:
            self.only_caller = self.callers[0]
        shared, batched = self.callers[0].shared, facts["batched"] if max_batch > 1 else ()
        self._batched = {name: BatchedMethod(shared, facts, name) for name in batched}
        self.facts = facts

    def deadline(self) -> int | None:
        if self.call_timeout is None and self._is_named:
            return deadline_after(self.callers[0].shared.named_call_timeout)
        return deadline_after(self.call_timeout)

    def call(self, operation: Operation, caller: ObjectCaller | None) -> tuple[ObjectCaller, Reply]:
        """Without a `caller`, any replica will do."""
        routed, batch, caller = self._route(operation, caller)
        deadline = self.deadline()
        if not (self.facts.get("device") and operation[0] == CALL):
            return self._call(routed, batch, caller, deadline)
        with receiving(kind_sent(*operation[3:])):
            while _lacks_gpu_sharing(*(answer := self._call(routed, batch, caller, deadline))):
                pass
        return answer

    async def call_async(
        self, operation: Operation, caller: ObjectCaller | None
    ) -> tuple[ObjectCaller, Reply]:
        routed, batch, caller = self._route(operation, caller)
        attempt = partial(self._call_async, routed, batch, caller, self.deadline())
        if not (self.facts.get("device") and operation[0] == CALL):
            return await attempt()
        with receiving(kind_sent(*operation[3:])):
            while _lacks_gpu_sharing(*(answer := await attempt())):
                pass
        return answer

    def _call(
        self,
        operation: Operation,
        batch: BatchKey,
        caller: ObjectCaller | None,
        deadline: int | None,
    ) -> tuple[ObjectCaller, Reply]:
        try:
            if caller:
                return caller, caller.call(operation, deadline, batch)
            callers = self.callers
            with closing(ReplicaChoice(self._replicas)) as choice:
                for seconds in choice.pauses(deadline, self._may_wait_in_worker(batch)):
                    waiting.sleep(seconds)
                return (caller := callers[choice.index]), caller.call(operation, deadline, batch)
        except StateLostError:
            self._replicas.note_all_reported()
            raise

    async def _call_async(
        self,
        operation: Operation,
        batch: BatchKey,
        caller: ObjectCaller | None,
        deadline: int | None,
    ) -> tuple[ObjectCaller, Reply]:
        import asyncio  # Slow to import, and loaded already if this runs.

        semaphore = None
        try:
            if caller:
                limiter = self._limiter_for(operation, caller)
                return caller, await caller.call_async(operation, deadline, limiter, batch)
            semaphore, callers = await self._choosers.enter(deadline), self.callers
            with closing(ReplicaChoice(self._replicas)) as choice:
                for seconds in choice.pauses(deadline, self._may_wait_in_worker(batch)):
                    await asyncio.sleep(seconds)
                caller = callers[choice.index]
                return caller, await caller.call_async(operation, deadline, self.for_readers, batch)
        except StateLostError:
            self._replicas.note_all_reported()
            raise
        finally:
            if semaphore:
                semaphore.release()

    def close(self) -> None:
        for shared in (*(caller.shared for caller in self.callers), *self._replaced):
            shared.close()

    def _after_fork(self) -> None:
        self.parts: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By the worker's number for each, so that one part has one proxy."""
        self._building = None

    def _prepare(self, deadline: int | None) -> None:
        first, *others = self._replicas.objects
        jobs = [BackgroundJob(partial(shared.prepared, deadline)) for shared in others]
        first.prepared(deadline)
        for job in jobs:
            while not job.wait(None):
                pass
            job.raise_error()

    def _move_on(self) -> None:
        callers = []
        for caller in self.callers:
            if (shared := caller.shared).is_replaced:
                shared.check_open()
                self._replaced.add(shared)
                caller = ObjectCaller(shared.successor())
            callers.append(caller)
        self.callers, self._replicas = callers, Replicas([caller.shared for caller in callers])

    def _adapt(self) -> None:
        """Follows the object that the first replica is now. A name's may have other settings."""
        first = self.callers[0].shared
        if not (prepared := first.current):
            return
        if (name := first.spec.followed) and (count := prepared.options_of_name.get("replicas", 1)):
            specs = [_with_replica(first.spec, name, n) for n in range(len(self.callers), count)]
            callers = self.callers[:count] + [ObjectCaller(ResilientObject(spec)) for spec in specs]
            self.callers, self._replicas = callers, Replicas([caller.shared for caller in callers])
        self.use_facts(prepared.engine_facts)
        self._known = prepared

    def _route(
        self, operation: Operation, caller: ObjectCaller | None
    ) -> tuple[Operation, BatchKey, ObjectCaller | None]:
        if self._is_named:
            if any(own.shared.is_replaced for own in self.callers):
                self._move_on()
            if self.callers[0].shared.current is not self._known:
                self._adapt()
            if (
                caller
                and caller.shared.is_replaced
                and operation[1]
                and operation[1][1] is not None
            ):
                caller = None  # A part that is an attribute follows the name too.
        batch, method = NO_BATCH, self._batched.get(operation[2])
        if method and operation[0] == CALL and not operation[1]:
            operation, batch = method.prepare(operation)
        if not caller and len(self.callers) == 1:
            caller = self.callers[0]
        # Another replica may be held by a stream too, whose reader waits for this one.
        return operation, batch, caller or next((c for c in self.callers if c.is_read_here), None)

    def _may_wait_in_worker(self, batch: BatchKey) -> bool:
        return batch.rows > 0 or self.facts["concurrency"] > 1

    def _limiter_for(self, operation: Operation, caller: ObjectCaller) -> AsyncLimiter:
        """A loop's calls that may change the object run in the order in which they were made."""
        if caller.is_read_here:  # The others may be waiting for its stream to end.
            return self.for_readers
        facts = self.facts
        is_free = facts["stateful"] is False or operation[2] in facts["batched"]
        return self._in_any_order if is_free or facts["concurrency"] > 1 else self._in_order


def _lacks_gpu_sharing(caller: ObjectCaller, reply: Reply) -> bool:
    """If so the call has not run, and for a while its tensors go through the host."""
    # Only a call that has offered GPU memory gets this.
    if has_failed := reply[0] == FAILED and CANNOT_SHARE in reply[1][1]:
        caller.shared.gpu_sharing.note_failure()
    return has_failed


def _with_replica(spec: LoadSpec, name: hal.FollowedName, number: int) -> LoadSpec:
    return replace(spec, source=name._replace(replica=number), digest=b"")
