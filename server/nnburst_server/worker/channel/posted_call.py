"""One call in Python, from the mailbox to its reply."""

from collections.abc import Callable, Hashable, Sequence
from time import monotonic

from nnburst_shared.channel import mailbox
from nnburst_shared.channel.mailbox import CHECK, COLLECT, RUN, RUN_ALONE
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Array, ExecutionResult, Timing
from nnburst_shared.system.clock import now

from ... import control
from ...statistics.latencies import bucket_of
from ..handling.request import Request
from .cancellation import cancelled_error
from .end import Channel


class PostedCall:
    """A private copy of what the client has posted. It is a handler's `Call`."""

    request: Request
    """Set by `bind`."""
    is_bound = False
    batch_kind: Hashable = None
    rows = 0
    runs_apart = False
    is_answered = False
    is_paused = False
    _began = 0.0
    on_answer: Callable[[], None] | None = None
    """Called once the call is answered or paused, if that is after its handler has returned."""

    def __init__(
        self, channel: Channel, slot: int, mode: int, is_reshaped: bool, deadline: int, body: bytes
    ) -> None:
        self.channel, self.burst = channel, channel.burst
        self.mode = mode
        self._slot = slot
        self._is_reshaped = is_reshaped
        self._deadline = deadline
        self._body = body

    @property
    def suits_loop(self) -> bool:
        """Whether the C loop could have run it in a batch."""
        native, batcher = self.burst.slots.native, self.burst.handler.native_batcher
        if not native or native.is_python_only or (batcher and batcher.declined_rows):
            return False
        return self.is_bound and bool(self.request.in_loop)

    @property
    def is_admitted(self) -> bool:
        return not self.is_bound or self.burst.handler.admits(self)

    def bind(self) -> bool:
        """Finds the call's request. Returns False if it has answered the call instead."""
        burst, channel = self.burst, self.channel
        channel.mark_started(None, monotonic())
        burst.client.note_call(burst, self.mode)
        try:
            if self._body and not self._is_reshaped:
                self.request = burst.bind(self._slot, self._body, self._deadline)
            elif bound := burst.slots.requests.get(self._slot):
                self.request = burst.reshape(bound, self._body) if self._is_reshaped else bound
            else:
                self.check_wanted()  # A cancellation may have emptied the slot.
                channel.publish(mailbox.UNBOUND, b"")
                self.is_answered = True
        except Exception as error:
            channel.fail(self._slot, error)
            self.is_answered = True
        self.is_bound = not self.is_answered
        return self.is_bound

    def begin(self, began: float) -> bool:
        """Its turn has come at that time. Returns whether there is anything left for a handler."""
        if not (self.is_bound or self.bind()):
            return False
        burst, request = self.burst, self.request
        self._began, self._posted_at = self._began or began, self.channel.posted_at
        self.channel.mark_started(request, self._began)
        self._entered = request.measure and now()
        if self.mode in (CHECK, COLLECT):
            try:
                result = request.declared_result() if self.mode == CHECK else self._collect()
            except Exception as error:
                self.fail(error)
            else:
                self.reply(result)
            return False
        burst.uncollected, burst.answering_version = None, burst.version
        if self.mode == RUN_ALONE:
            self._tell_of_running_alone(True)
        return True

    def check_wanted(self) -> None:
        self.burst.cancellation.check_wanted(self.burst.sequence, self._deadline)

    def note_version(self, version: int) -> None:
        self.channel.mark_version(version)

    def start(self) -> None:
        cancellation, sequence = self.burst.cancellation, self.burst.sequence
        cancellation.running = sequence, self.request  # First, so that no cancellation is missed.
        cancellation.check_wanted(sequence, self._deadline)
        self._started = self._entered and now()

    def store(self, outputs: Sequence[Array] | None) -> ExecutionResult:
        burst, request, ran = self.burst, self.request, self._entered and now()
        burst.cancellation.running = None
        if burst.cancellation.cancelled == burst.sequence:
            burst.cancellation.wait()
        if not request.counters.executions:
            burst.notify(control.FirstAnswer(burst.handler.number))
        request.counters.executions += 1
        if outputs is None:
            assert request.in_place_result
            result = request.in_place_result
        else:
            result, fits = request.store(outputs)
            if not fits:
                if request.invocation.growable_outputs:
                    burst.uncollected = dict(zip(request.output_names, outputs, strict=True))
                return result
        if ran:
            return result._replace(timing=Timing(ran - self._started, now() - self._entered))
        return result

    def reply(self, result: ExecutionResult, wakes_with_batch: bool = False) -> None:
        channel, request = self.channel, self.request
        if self.mode == RUN_ALONE:
            self._tell_of_running_alone(False)
        if not self._is_reshaped and request.note_reply(result):
            channel.publish(mailbox.REPEATED, b"", wakes_with_batch)
        elif self._is_reshaped and (shapes := request.packed_output_shapes(result)):
            channel.publish(mailbox.SHAPES, shapes, wakes_with_batch)
        else:
            channel.reply(self._slot, result, wakes_with_batch)
        self._conclude(result)

    def fail(self, error: Exception) -> None:
        cancellation = self.burst.cancellation
        was_running, cancellation.running = cancellation.running, None
        if was_running and cancellation.cancelled == self.burst.sequence:
            error = cancelled_error()  # And not whatever the engine made of it.
        if self.mode == RUN_ALONE:
            self._tell_of_running_alone(False)
        self.request.note_reply(None)
        self.channel.fail(self._slot, error)
        self._conclude(None)

    def run_apart(self) -> None:
        self.runs_apart, self.batch_kind = True, None

    def turn_away(self) -> None:
        self.channel.mark_waiting()
        self.channel.dismiss(-1)
        if self.mode == RUN_ALONE:
            self._tell_of_running_alone(False)
        self.is_answered = True

    def run_later(self) -> None:
        self.channel.mark_waiting()
        self.is_paused = True
        if self.on_answer:
            self.on_answer()

    def _conclude(self, result: ExecutionResult | None) -> None:
        """After the reply, so that the client does not wait for this."""
        counters, began = self.request.counters, self._began
        counters.called_at = ended = monotonic()  # The monitor may never see a short-lived channel.
        waited = began - self._posted_at if 0 < self._posted_at < began else 0.0
        counters.compute_seconds += ended - began
        counters.queue_seconds += waited
        if result and self.mode in (RUN, RUN_ALONE):
            counters.queue_latencies[bucket_of(waited)] += 1
            counters.compute_latencies[bucket_of(ended - began)] += 1
        try:
            if result and self.mode == RUN and self.burst.slots.native:
                self.burst.offer_to_loop(self._slot, self, result, self._is_reshaped)
        finally:
            self.is_answered = True  # Only now may another thread take the channel.
            if self.on_answer:
                self.on_answer()

    def _collect(self) -> ExecutionResult:
        kept = self.burst.uncollected
        if kept is None or list(kept) != self.request.output_names:
            raise InvalidArgumentError("the burst has kept no results for these outputs")
        result, fits = self.request.store(list(kept.values()))
        if fits:
            self.burst.uncollected = None
        return result

    def _tell_of_running_alone(self, is_running: bool) -> None:
        burst = self.burst
        burst.notify(control.RunningAlone(burst.handler.number, burst.settings.client, is_running))
