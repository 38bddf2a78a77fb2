"""Prepares and answers the calls of models that batch."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence

from nnburst_shared.channel.mailbox import RUN, RUN_ALONE
from nnburst_shared.contract.types import Array

from ..channel import Call, Channel
from ..model import WorkerModel
from ..request import BoundRequest
from .stacking import Entry, Member
from .tried_stacking import TriedStacker

_log = logging.getLogger(__name__)


class Batches:
    def __init__(self, wake_callers: Callable[[Sequence[Channel]], None]) -> None:
        self._wake_callers = wake_callers
        self.stackers: dict[int, TriedStacker] = {}
        """By model. One that joins its own calls has none."""
        self._members: weakref.WeakKeyDictionary[BoundRequest, Member | None] = (
            weakref.WeakKeyDictionary()
        )

    def prepare(self, call: Call) -> bool:
        """Finds which batches a call fits. Returns False if the call has been answered instead."""
        channel = call.channel
        if call.mode != RUN:
            return True
        if not channel.bind(call) or not (request := call.request):
            return False
        channel.mark_waiting()
        model = channel.burst.model
        if not (stacker := self.stackers.get(model.number)):
            call.batch_kind, call.rows = request.binding.batch_key() or (None, 0)
            return True
        if not (member := self._members.get(request)):
            member = self._members[request] = stacker.describe(request)
        if member:
            call.batch_kind, call.rows = stacker.kind_of_call(member, model.stream), member.rows
        return True

    def answer(self, batch: Sequence[Call], began: float) -> None:
        model, ready = batch[0].channel.burst.model, []
        joins = len(batch) > 1 or (batch[0].batch_kind and model.engine.rounds_shapes)
        for call in batch:
            call.channel.mark_started(call.request)
            burst = call.channel.burst
            if not (joins and call.request and burst.is_ready(call.request, call.deadline)):
                continue
            # Two calls of one stream run one after the other.
            if not (stream := burst.model.stream) or stream.lock.acquire(blocking=False):
                ready.append(call)
        to_wake: list[Channel] = []
        try:
            results = self._run_together(model, ready) if ready else {}
            sizes, is_stacked = model.counters.batch_sizes, model.number in self.stackers
            if results:
                # A trial batch that fails has been answered from lone runs.
                size = 1 if model.counters.unbatched_reason and is_stacked else len(results)
                sizes[size] = sizes.get(size, 0) + len(results) // size
            # A shared object's binding may still have work to do, which no other caller waits for.
            is_quick = len(results) > 1 and is_stacked
            for call, arrays in results.items():
                call.channel.to_wake = to_wake if is_quick else None
                call.channel.answer(call, began, arrays)
                call.channel.to_wake = None
        finally:
            for call in ready if model.stream else ():
                if stream := call.channel.burst.model.stream:
                    stream.lock.release()
        if to_wake:
            self._wake_callers(to_wake)
        for call in batch:
            if call not in results:
                if call.mode in (RUN, RUN_ALONE):
                    sizes[1] = sizes.get(1, 0) + 1
                call.channel.answer(call, began)

    def _run_together(
        self, model: WorkerModel, calls: Sequence[Call]
    ) -> Mapping[Call, list[Array] | None]:
        """Empty if the batch fails. Each call then runs by itself, so only a bad one fails."""
        requests = [call.request for call in calls if call.request]
        try:
            if not (stacker := self.stackers.get(model.number)):
                bindings = [request.binding for request in requests]
                has_run = len(calls) > 1 and model.program.run_together(bindings)
                return dict.fromkeys(calls) if has_run else {}
            entries = [
                Entry(member, request, call.channel.burst.model.stream)
                for call, request in zip(calls, requests, strict=True)
                if (member := self._members[request])
            ]
            return dict(zip(calls, stacker.run(entries, calls[0].batch_kind), strict=True))
        except Exception as error:
            _log.debug("a batch failed, and its calls run apart: %r", str(error))
            return {}
