"""A channel as the C loop knows it: which requests the loop may run, and what it has counted."""

from collections.abc import Callable, Sequence
from ctypes import c_int64

import numpy as np

from nnburst_shared.contract.types import ExecutionResult, Interface, Invocation
from nnburst_shared.contract.validation import CheckedRequest

from ... import native
from ...statistics.counters import Counters
from ...statistics.latencies import BUCKETS
from .batcher import NativeBatcher
from .request import NativeRequest, NativeRun, output_rules

_COUNTS = 5


class NativeChannel:
    """Its burst's lock guards it. `recall` has an executor bring the channel to Python."""

    def __init__(
        self,
        loop: int,
        number: int,
        interface: Interface,
        batcher: NativeBatcher | None,
        recall: Callable[[], None],
    ) -> None:
        self._interface, self._batcher = interface, batcher
        self.is_python_only = False
        self.withdrawn: NativeRequest | None = None
        """One that left its slot while it ran. Clear it when Python holds the channel."""
        self._library = native.library()
        self._place = loop, number
        self._recall = recall
        self._offered: dict[int, NativeRequest] = {}
        self._counted = [0] * _COUNTS
        self._latencies = np.zeros((2, BUCKETS), np.uint32)

    def switch(self, interface: Interface, batcher: NativeBatcher | None) -> None:
        """While Python holds the channel, and its slots are empty."""
        self._interface, self._batcher = interface, batcher
        self._library.set_batcher(*self._place, batcher and batcher.address)

    def convert(
        self,
        run: NativeRun,
        invocation: Invocation,
        checked: CheckedRequest,
        regions: Sequence[memoryview],
        example: tuple[CheckedRequest, ExecutionResult] | None,
    ) -> NativeRequest | None:
        """A request for the loop, if it can run there.

        `example` is a run of it, perhaps with other shapes. Without one, outputs get no rules.
        """
        call, outputs = run.call, checked.outputs
        if any(argument.offset % spec.dtype.itemsize for spec, argument, _ in outputs):
            return None
        if not (call.batch_engine if self._batcher else call.engine):
            return None
        if _names(call.interface) != _names(self._interface):
            return None  # The backend has handed on the binding of another one.
        rules = output_rules(call, *example) if example else [None] * len(outputs)
        # Only Python checks the shapes that a caller has given for its outputs.
        is_given = any(argument.dimensions is not None for _, argument, _ in outputs)
        if is_given and (invocation.reshapable_inputs or None in rules):
            return None
        return NativeRequest(run, invocation, checked, regions, rules, self._batcher)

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

    def add_counts(self, counters: Counters, with_latencies: bool) -> None:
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
        if with_latencies and self._counted[0]:
            self._add_latencies(counters)

    def _add_latencies(self, counters: Counters) -> None:
        earlier, self._latencies = self._latencies, np.empty_like(self._latencies)
        self._library.read_latencies(*self._place, self._latencies.ctypes.data)
        added = self._latencies - earlier
        totals = counters.queue_latencies, counters.compute_latencies
        for kind, bucket in zip(*added.nonzero(), strict=True):
            totals[kind][bucket] += int(added[kind, bucket])


def _names(interface: Interface) -> list[str]:
    return [spec.name for spec in (*interface.inputs, *interface.outputs)]
