"""A channel as the C loop knows it: which requests the loop may run, and what it has counted."""

from collections.abc import Callable
from ctypes import c_int64

import numpy as np

from nnburst_shared.channel.mailbox import HAND_OFF
from nnburst_shared.contract.types import ExecutionResult, Interface

from .. import native
from ..counters import Counters
from ..latencies import BUCKETS
from .model import WorkerModel
from .native_request import NativeRequest, output_rules
from .request import BoundRequest
from .streams.program import StreamBinding

_COUNTS = 5


class NativeChannel:
    """Its burst's lock guards it. `recall` has an executor bring the channel to Python."""

    def __init__(
        self, loop: int, number: int, version: int, model: WorkerModel, recall: Callable[[], None]
    ) -> None:
        self._interface = model.program.interface
        self._batcher = model.native_batcher
        self.is_python_only = False
        self.withdrawn: NativeRequest | None = None
        """One that left its slot while it ran. Clear it when Python holds the channel."""
        self._library = native.library()
        self._place = loop, number
        self._reads_shapes = version == HAND_OFF
        self._recall = recall
        self._offered: dict[int, NativeRequest] = {}
        self._counted = [0] * _COUNTS
        self._latencies = np.zeros((2, BUCKETS), np.uint32)

    def switch(self, model: WorkerModel) -> None:
        """While Python holds the channel, and its slots are empty."""
        self._interface, self._batcher = model.program.interface, model.native_batcher
        self._library.set_batcher(*self._place, self._batcher and self._batcher.address)
        if model.batches_at_once and not self._batcher:
            self.leave_to_python()

    def convert(
        self, bound: BoundRequest, ran: BoundRequest, result: ExecutionResult
    ) -> NativeRequest | None:
        """`bound` for the loop, if it can run there. `ran` is it, or it with other shapes."""
        outputs = bound.checked.outputs
        is_plain = not (bound.measure or bound.uses_buffers or bound.staged_inputs)
        is_aligned = not any(argument.offset % spec.dtype.itemsize for spec, argument, _ in outputs)
        if not is_plain or not is_aligned:
            return None
        if isinstance(ran.binding, StreamBinding):
            call, state = ran.binding.native_step() or (None, None)
        else:
            call, state = ran.binding.native_call(), None
        if not call or not (call.batch_engine if self._batcher else call.engine):
            return None
        if _names(call.interface) != _names(self._interface):
            return None  # The backend has handed on the binding of another one.
        rules = output_rules(call, ran.checked, result)
        if bound.native:  # It failed where Python did not, so a rule is false after all.
            rules = [None] * len(rules)
        # Only Python checks the shapes that a caller has given for its outputs.
        is_given = any(argument.dimensions is not None for _, argument, _ in outputs)
        if is_given and bound.invocation.reshapable_inputs:
            return None
        if None in rules and (is_given or not self._reads_shapes):
            return None
        return NativeRequest(
            call, bound.invocation, bound.checked, bound.regions(), rules, state, self._batcher
        )

    def set_request(self, slot: int, request: NativeRequest | None) -> None:
        running = self._library.set_request(*self._place, slot, request and request.address)
        earlier = self._offered.pop(slot, None)
        if request:
            self._offered[slot] = request
        if earlier and earlier.address == running:
            self.withdrawn = earlier
            self._recall()

    def cancel(self, sequence: int) -> NativeRequest | None:
        """Keeps a call from starting. Returns its request if it has started."""
        running = self._library.cancel_call(*self._place, sequence)
        known = *self._offered.values(), self.withdrawn
        return next((request for request in known if request and request.address == running), None)

    def leave_to_python(self) -> None:
        self.is_python_only = True
        self._library.set_python_only(*self._place)

    def add_counts(self, counters: Counters) -> None:
        """Adds what the loop has counted since the last time."""
        self._library.read_counts(*self._place, totals := (c_int64 * _COUNTS)())
        earlier, self._counted = self._counted, list(totals)
        if earlier != self._counted:
            calls, queue_ns, compute_ns, imported, copied = map(int.__sub__, self._counted, earlier)
            counters.executions += calls
            counters.queue_seconds += queue_ns * 1e-9
            counters.compute_seconds += compute_ns * 1e-9
            counters.bytes_imported += imported
            counters.bytes_copied += copied

    def add_latencies(self, counters: Counters) -> None:
        """Call it after `add_counts`."""
        if not self._counted[0]:
            return
        earlier, self._latencies = self._latencies, np.empty_like(self._latencies)
        self._library.read_latencies(*self._place, self._latencies.ctypes.data)
        added, totals = (
            self._latencies - earlier,
            (counters.queue_latencies, counters.compute_latencies),
        )
        for kind, bucket in zip(*added.nonzero(), strict=True):
            totals[kind][bucket] += int(added[kind, bucket])


def _names(interface: Interface) -> list[str]:
    return [spec.name for spec in (*interface.inputs, *interface.outputs)]
