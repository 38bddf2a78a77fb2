"""A burst in the worker: its memory tokens, its bound requests, and the one execution function."""

import threading
from collections.abc import Callable, Sequence

from nnburst_shared.channel import packed_shapes
from nnburst_shared.channel.mailbox import CHECK, COLLECT, RUN, RUN_ALONE
from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import Error, InvalidArgumentError, MissedDeadlineError
from nnburst_shared.contract.types import NO_TOKEN, Array, ExecutionResult, Invocation, Pool, Timing
from nnburst_shared.contract.validation import check_invocation, reshape
from nnburst_shared.system.clock import check_deadline, now
from nnburst_shared.system.segments import Segment

from .. import control
from ..backends import Binding
from .buffers import Buffers
from .mappings import ClientMappings
from .model import WorkerModel
from .native_channel import NativeChannel
from .request import BoundRequest
from .streams.program import StreamBinding
from .streams.stream import Step, Stream

_MOST_VARIANTS = 256


class WorkerBurst:
    """One executor at a time calls `bind` and `execute`. The control thread calls the rest."""

    def __init__(
        self,
        settings: control.OpenBurst,
        model: WorkerModel,
        mappings: ClientMappings,
        buffers: Buffers,
    ) -> None:
        self.settings = settings
        self.model = model
        self.version = settings.version
        self.answering_version = settings.version
        """The one that made the latest results, which may have been kept over an update."""
        self.slots: dict[int, BoundRequest] = {}
        self.native: NativeChannel | None = None
        self.sequence = 0
        """The sequence number of the call that is being served."""
        self.given_up = memoryview(bytes(8)).cast("I")
        """The words of the mailbox in which the client marks the calls that it has given up."""
        self._mappings = mappings
        self._buffers = buffers
        self._lock = threading.Lock()
        self._cached: dict[int, Segment] = {}
        self._variants: dict[tuple[BoundRequest, bytes], BoundRequest] = {}
        """Requests with the shapes that reshaped calls have brought."""
        self._kept: dict[str, Array] | None = None
        self._latest_step: Step | None = None
        self._running: BoundRequest | None = None
        self._cancelled = -1
        self._abandoned = False
        self._releases = 0

    def bind(self, slot: int, encoded: bytes, deadline: int) -> BoundRequest:
        """Validates and binds a request. It stays in `slot` unless a pool of it has no token."""
        if bound := self._move_to_slot(slot, encoded):
            return bound
        invocation = wire.decode_invocation(encoded)
        if not self.settings.takes_hints:
            config = invocation.config._replace(hints=(), extension_name_to_prefix=())
            invocation = invocation._replace(config=config)
        with self._lock:
            invocation, buffers = self._buffers.resolve(invocation, self.settings.owner)
            request = check_invocation(self.model.program.interface, invocation)
            # A call that was given up must not cache tokens that have been released since.
            self.check_wanted(deadline)
            pairs = list(zip(invocation.pools, invocation.tokens, strict=True))
            pools = [buffers.get(at) or self._resolve(*pair) for at, pair in enumerate(pairs)]
            releases = self._releases
        # Unlocked, since a backend may compile here, and the control thread must stay free.
        bound = BoundRequest(self.model, encoded, invocation, request, pools)
        with self._lock:
            if releases == self._releases and all(p.buffer or t != NO_TOKEN for p, t in pairs):
                self._set_slot(slot, bound)
        return bound

    def reshape(self, template: BoundRequest, packed: bytes) -> BoundRequest:
        """Validates and binds a request with other shapes."""
        if variant := self._variants.get((template, packed)):
            return variant
        if template.uses_buffers:
            raise InvalidArgumentError("a request with driver buffers cannot be reshaped")
        try:
            shapes = packed_shapes.unpack_inputs(packed)
        except ValueError:
            raise InvalidArgumentError("the shapes are not whole ranks and extents") from None
        variant, interface = template, self.model.program.interface
        if shapes != [tensor.shape for tensor in template.checked.inputs]:
            invocation = reshape(interface, template.invocation, shapes)
            request = check_invocation(interface, invocation)
            variant = BoundRequest(self.model, b"", invocation, request, template.pools)
            variant.template = template
        with self._lock:
            if len(self._variants) >= _MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            if template in self.slots.values():
                self._variants[template, packed] = variant
        return variant

    def offer_to_loop(
        self, slot: int, ran: BoundRequest, result: ExecutionResult, is_reshaped: bool
    ) -> None:
        """After a run in Python. From a request's second run on, the C loop may answer it."""
        bound, native = self.slots.get(slot), self.native
        if not bound or not native or native.is_python_only:
            return
        bound.python_runs += 1
        is_due = (
            bound.native.has_failed and bound.native.has_rules
            if bound.native
            else bound.python_runs == 2
        )
        if is_due and (request := native.convert(bound, ran, result)):
            request.note_reply(None if is_reshaped else result)
            with self._lock:
                bound.native = request
                if self.slots.get(slot) is bound:
                    native.set_request(slot, request)
        elif is_due and bound.native:
            bound.native.has_rules = False

    def execute(
        self, bound: BoundRequest, deadline: int, mode: int, arrays: Sequence[Array] | None
    ) -> ExecutionResult:
        """`arrays` are the request's rows of a batch that has run, if it was in one."""
        if mode:
            return self._execute_in_mode(bound, deadline, mode)
        self.model.has_run = True
        if not (stream := self.model.stream):
            return self._run(bound, deadline, arrays)
        if arrays is not None:  # The batch holds the lock.
            return self._step(stream, bound, deadline, arrays)
        with stream.lock:
            return self._step(stream, bound, deadline, None)

    def _step(
        self, stream: Stream, bound: BoundRequest, deadline: int, arrays: Sequence[Array] | None
    ) -> ExecutionResult:
        """Runs a stream's call. Its state advances only if the client gets the results."""
        binding = bound.engine_binding
        assert isinstance(binding, StreamBinding)
        try:
            result = self._run(bound, deadline, arrays)
            if self._kept is not None or all(shape.is_sufficient for shape in result.output_shapes):
                self.check_wanted(deadline)
                self._latest_step = Step(self.given_up, self.sequence)
                stream.advance(binding.next_state, self._latest_step)
                if self._kept is None and (request := bound.in_loop) and request.state:
                    stream.lend(request.state)
        finally:
            binding.next_state = ()
        return result

    def _run(
        self, bound: BoundRequest, deadline: int, arrays: Sequence[Array] | None
    ) -> ExecutionResult:
        entered = now() if bound.measure else 0
        self._kept, sequence, self.answering_version = None, self.sequence, self.version
        if bound.staged_inputs and arrays is None:
            bound.copy_inputs()  # Before the check: a call that is still wanted has its own inputs.
        if deadline != -1 or self._abandoned or self.given_up[0] == sequence + 1:
            self.check_wanted(deadline)
        self._running = bound
        try:
            if self._cancelled == sequence:
                raise _cancelled()
            began = entered and now()
            arrays = bound.binding.run() if arrays is None else arrays
        except Exception:
            if self._cancelled == sequence:
                raise _cancelled() from None
            raise
        finally:
            self._running = None
            if self._cancelled == sequence:
                self.wait_for_cancellation()
        ran = entered and now()

        counters = self.model.counters
        if not counters.executions:
            self.model.notify(control.FirstAnswer(self.model.number))
        counters.executions += 1
        counters.bytes_imported += bound.input_bytes_imported
        counters.bytes_copied += bound.input_bytes_copied
        if arrays is None and (result := bound.in_place_result):
            counters.bytes_imported += bound.output_bytes_imported
        else:
            arrays = arrays or bound.output_arrays()
            result, fits = bound.store(arrays)
            if not fits:
                if bound.invocation.growable_outputs:
                    self._kept = dict(zip(bound.output_names, arrays, strict=True))
                return result
        if entered:
            return result._replace(timing=Timing(ran - began, now() - entered))
        return result

    def settle_step(self, mode: int) -> None:
        """For a stream, as a call arrives: notes whether the client got its last step's results."""
        if not (step := self._latest_step):
            return
        step.leave_loop()
        step.was_given_up |= step.sequence == self.sequence  # It ran in C, but got no reply.
        if not step.is_given_up():
            step.was_given_up = self._kept is not None and mode in (RUN, RUN_ALONE)

    def is_ready(self, bound: BoundRequest, deadline: int) -> bool:
        """Copies a request's inputs for a batch. After False, `execute` gives the error."""
        try:
            self.check_wanted(deadline)
            bound.copy_inputs()
        except Error:
            return False
        return True

    def release_memory(self, token: int) -> None:
        with self._lock:
            self._cached.pop(token, None)
            self._unbind(lambda invocation: token in invocation.tokens)

    def release_buffer(self, token: int) -> None:
        with self._lock:
            self._unbind(lambda invocation: any(pool.buffer == token for pool in invocation.pools))

    def unbind_all(self) -> None:
        with self._lock:
            self._unbind(lambda invocation: True)

    def switch(self, model: WorkerModel, version: int) -> None:
        """Between calls: goes on with another version of the model."""
        with self._lock:
            self._unbind(lambda invocation: True)
            if self.native:
                self.native.add_counts(self.model.counters)
                self.native.add_latencies(self.model.counters)
                self.native.switch(model)
            self.model, self.version = model, version
            if self._kept is None:
                self.answering_version = version

    def cached_segments(self) -> list[Segment]:
        return list(self._cached.values())

    def empty_slot(self, slot: int) -> None:
        with self._lock:
            if bound := self.slots.get(slot):
                self._remove_slots(lambda other: other is bound)

    def cancel(self, sequence: int) -> None:
        """Ends the call `sequence` if it runs, and keeps it from starting if it waits."""
        with self._lock:
            self._cancelled = sequence
            # The run may be just ending. Either way, what has been cancelled never runs again.
            if self.native and (running := self.native.cancel(sequence)) and running.cancel:
                self._remove_slots(lambda other: other.native is running)
                running.cancel()
            bound = self._running
            if (
                bound
                and self.sequence == sequence
                and type(bound.binding).cancel is not Binding.cancel
            ):
                self._remove_slots(lambda other: other is bound)
                bound.binding.cancel()

    def wait_for_cancellation(self) -> None:
        """A `cancel` that is under way must finish before the next call can start."""
        with self._lock:
            pass

    def forget_cancellations(self) -> None:
        """Called as the sequence number wraps, so that they cannot hit later calls."""
        self.cancel(-1)
        self.given_up[0] = self.given_up[1] = 0

    def abandon(self, posted: int) -> None:
        self._abandoned = True
        self.leave_to_python()
        self.cancel(posted)

    def leave_to_python(self) -> None:
        with self._lock:
            if self.native:
                self.native.leave_to_python()

    def add_native_counts(self, with_latencies: bool = False, is_closing: bool = False) -> None:
        with self._lock:
            if self.native:
                self.native.add_counts(self.model.counters)
                if with_latencies or is_closing:
                    self.native.add_latencies(self.model.counters)
            if is_closing:
                self.native = None

    def _unbind(self, is_affected: Callable[[Invocation], bool]) -> None:
        self._releases += 1
        self._remove_slots(lambda bound: is_affected(bound.invocation))

    def _remove_slots(self, is_affected: Callable[[BoundRequest], bool]) -> None:
        for slot, bound in list(self.slots.items()):
            if is_affected(bound):
                self._set_slot(slot, None)
        self._variants = {
            key: variant
            for key, variant in self._variants.items()
            if not is_affected(key[0]) and not is_affected(variant)
        }

    def _set_slot(self, slot: int, bound: BoundRequest | None) -> None:
        if bound:
            self.slots[slot] = bound
        else:
            self.slots.pop(slot, None)
        if self.native:
            self.native.set_request(slot, bound.native if bound else None)

    def _move_to_slot(self, slot: int, encoded: bytes) -> BoundRequest | None:
        """Finds a request that the client sends again, as it does after a missed deadline.

        Binding it anew could take all of the next call's time as well.
        """
        with self._lock:
            for other, bound in self.slots.copy().items():
                if bound.encoded == encoded:
                    self._set_slot(other, None)
                    self._set_slot(slot, bound)
                    bound.note_reply(None)
                    return bound
            self._set_slot(slot, None)
        return None

    def _execute_in_mode(self, bound: BoundRequest, deadline: int, mode: int) -> ExecutionResult:
        if mode == COLLECT:
            return self._collect(bound)
        if mode == CHECK:
            return bound.declared_result
        number, client = self.model.number, self.settings.client
        self.model.notify(control.RunningAlone(number, client, True))
        try:
            return self.execute(bound, deadline, RUN, None)
        finally:
            self.model.notify(control.RunningAlone(number, client, False))

    def check_wanted(self, deadline: int) -> None:
        if self._abandoned or self.sequence in (self._cancelled, self.given_up[0] - 1):
            raise _cancelled()
        try:
            check_deadline(deadline)
        except MissedDeadlineError:  # It was in time when it arrived, so this one is transient.
            raise MissedDeadlineError("the deadline passed while the call waited") from None

    def _collect(self, bound: BoundRequest) -> ExecutionResult:
        if self._kept is None or list(self._kept) != bound.output_names:
            raise InvalidArgumentError("the burst has kept no results for these outputs")
        result, fits = bound.store(list(self._kept.values()))
        if fits:
            self._kept = None
            if self._latest_step:  # The client may give up this call too.
                self._latest_step.sequence = self.sequence
        return result

    def _resolve(self, pool: Pool, token: int) -> Segment:
        if token == NO_TOKEN:
            return self._mappings.attach(pool)
        if (segment := self._cached.get(token)) is None:
            segment = self._cached[token] = self._mappings.attach(pool)
        elif (segment.name, segment.size) != (pool.name.lstrip("/"), pool.size):
            raise InvalidArgumentError(
                f"token {token} names the pool {segment.name!r} of {segment.size} bytes; "
                "release it before giving it to another"
            )
        segment.check_not_shrunk()
        return segment


def _cancelled() -> MissedDeadlineError:
    return MissedDeadlineError("the execution was cancelled")
