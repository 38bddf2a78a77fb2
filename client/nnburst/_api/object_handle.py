"""What stands behind a proxy: the object's replicas, and what is known of its members."""

import hashlib
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from nnburst_shared.objects.fingerprint import pickle_main_by_value
from nnburst_shared.objects.tensors import is_tensor
from nnburst_shared.system import waiting
from nnburst_shared.system.background import BackgroundJob
from nnburst_shared.system.clock import deadline_after

from .._calls.lender import AsyncLimiter
from .._calls.load_spec import LoadSpec
from .._calls.message_workspace import NO_BATCH
from .._calls.object_caller import ObjectCaller, Reply
from .._calls.replica_choice import ReplicaChoice, Replicas
from .._calls.resilient_object import ResilientObject


class ObjectHandle:
    facts: dict[str, Any]

    def __init__(
        self, specs: Sequence[LoadSpec], is_stateful: bool, call_timeout: float | None
    ) -> None:
        pickle_main_by_value()
        self.is_stateful = is_stateful
        self.call_timeout = call_timeout
        self.callers = [ObjectCaller(ResilientObject(spec, is_stateful)) for spec in specs]
        self._replicas = Replicas([caller.shared for caller in self.callers])
        self._limiter = AsyncLimiter(len(specs) * specs[0].engine["max_batch"] + 1)

    def build(self, deadline: int | None) -> None:
        """Builds all replicas side by side, or finds them."""
        first, *others = self._replicas.objects
        try:
            jobs = [BackgroundJob(partial(shared.prepared, deadline)) for shared in others]
            self.facts = first.prepared(deadline).engine_facts
            for job in jobs:
                while not job.wait(None):
                    pass
                job.raise_error()
        except BaseException:
            self.close()
            raise

    def call(self, kind: int, name: str, args: Any, kwargs: Any) -> tuple[ObjectCaller, Reply]:
        deadline, batch = deadline_after(self.call_timeout), NO_BATCH
        if name in self.facts["first_parameters"]:
            args, kwargs, batch = self._as_batched(name, args, kwargs)
        if len(self.callers) == 1:
            return self.callers[0], self.callers[0].call(kind, name, args, kwargs, deadline, batch)
        with closing(ReplicaChoice(self._replicas)) as choice:
            for seconds in choice.pauses(deadline, batch is not NO_BATCH):
                waiting.sleep(seconds)
            caller = self.callers[choice.index]
            return caller, caller.call(kind, name, args, kwargs, deadline, batch)

    async def call_async(
        self, kind: int, name: str, args: Any, kwargs: Any
    ) -> tuple[ObjectCaller, Reply]:
        import asyncio  # Slow to import, and loaded already if this runs.

        deadline, batch = deadline_after(self.call_timeout), NO_BATCH
        if name in self.facts["first_parameters"]:
            args, kwargs, batch = self._as_batched(name, args, kwargs)
        if len(self.callers) == 1:
            [caller] = self.callers
            return caller, await caller.call_async(kind, name, args, kwargs, deadline, batch)
        # Each task that chooses has a descriptor for each replica, so only a few do at once.
        semaphore = await self._limiter.enter(deadline)
        try:
            with closing(ReplicaChoice(self._replicas)) as choice:
                for seconds in choice.pauses(deadline, batch is not NO_BATCH):
                    await asyncio.sleep(seconds)
                caller = self.callers[choice.index]
                return caller, await caller.call_async(kind, name, args, kwargs, deadline, batch)
        finally:
            semaphore.release()

    def close(self) -> None:
        for caller in self.callers:
            caller.shared.close()

    def _as_batched(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any, tuple[int, bytes]]:
        """Returns the arguments with the rows first, and what the worker needs to find a batch."""
        if not args and (first := self.facts["first_parameters"][name]) in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop(first),)
        if args and (layout := _layout_of_rows(args[0])) and len(args[0]):
            with suppress(Exception):  # The call itself says what cannot be pickled.
                others = cloudpickle.dumps((name, layout, args[1:], sorted(kwargs.items())))
                digest = hashlib.blake2b(others, digest_size=16).digest()
                return args, kwargs, (len(args[0]), digest)
        return args, kwargs, NO_BATCH


def _layout_of_rows(rows: Any) -> str:
    """Equal for values whose rows can be joined. "" for any other value."""
    if type(rows) is list:
        return "list"
    if type(rows) is np.ndarray and rows.ndim:
        return f"array {rows.dtype!r} {rows.shape[1:]}"
    if is_tensor(rows) and rows.ndim:
        return f"tensor {rows.dtype} {rows.shape[1:]} {rows.device} {rows.requires_grad}"
    return ""
