"""A burst in the worker: it binds a client's requests, and keeps them while their pools last."""

import threading
from collections.abc import Callable

from nnburst_shared.contract.channel_messages import decode_invocation
from nnburst_shared.contract.types import NO_TOKEN, Array, ExecutionResult, Invocation
from nnburst_shared.contract.validation import check_invocation

from ... import control
from ..handling.handler import Call, ClientState, Notify
from ..handling.request import Request, RequestSource
from .buffers import Buffers
from .cancellation import Cancellation
from .mappings import ClientMappings
from .slots import Slots, bind_variant
from .tokens import MemoryTokens


class Burst:
    """Whoever holds its channel binds. The control thread releases, at any time."""

    def __init__(
        self,
        settings: control.OpenBurst,
        client: ClientState,
        mappings: ClientMappings,
        buffers: Buffers,
        notify: Notify,
    ) -> None:
        self.settings = settings
        self.client, self.handler = client, client.handler
        self.notify = notify
        self.version = settings.version
        self.answering_version = settings.version
        """The one that made the latest results, which may have been kept over an update."""
        self.sequence = 0
        self.shown_method: memoryview
        """Its channel sets it."""
        self.uncollected: dict[str, Array] | None = None
        """Results that did not fit, until the client has made room."""
        self._lock = threading.Lock()
        self.slots = Slots()
        self.tokens = MemoryTokens(mappings)
        self.cancellation = Cancellation(self.slots, self._lock)
        self._buffers = buffers
        self._releases = 0

    @property
    def given_up(self) -> memoryview:
        return self.cancellation.given_up

    @property
    def has_uncollected_results(self) -> bool:
        return self.uncollected is not None

    @property
    def is_wanted(self) -> bool:
        return self.cancellation.is_posted_call_wanted()

    def bind(self, slot: int, encoded: bytes, deadline: int) -> Request:
        """Validates and binds a request. It stays in `slot` unless a pool of it has no token."""
        with self._lock:
            if request := self.slots.move_here(slot, encoded):
                return request
        invocation = decode_invocation(encoded)
        if not self.settings.takes_hints:
            config = invocation.config._replace(hints=(), extension_name_to_prefix=())
            invocation = invocation._replace(config=config)
        with self._lock:
            invocation, buffers = self._buffers.resolve(invocation, self.settings.owner)
            checked = check_invocation(self.handler.interface, invocation)
            # A call that was given up must not cache tokens that have been released since.
            self.cancellation.check_wanted(self.sequence, deadline)
            pairs = list(zip(invocation.pools, invocation.tokens, strict=True))
            pools = [buffers.get(at) or self.tokens.resolve(*pair) for at, pair in enumerate(pairs)]
            releases = self._releases
        # Unlocked, since a backend may compile here, and the control thread must stay free.
        request = self.client.bind(RequestSource(encoded, invocation, checked, pools))
        with self._lock:
            if releases == self._releases and all(p.buffer or t != NO_TOKEN for p, t in pairs):
                self.slots.set(slot, request)
        return request

    def reshape(self, template: Request, packed: bytes) -> Request:
        if not (variant := self.slots.variants.get((template, packed))):
            variant = bind_variant(self.client, template, packed)
            with self._lock:
                self.slots.add_variant(template, packed, variant)
        return variant

    def offer_to_loop(
        self, slot: int, call: Call[Request], result: ExecutionResult, is_reshaped: bool
    ) -> None:
        """After a run in Python. From a request's second run on, the C loop may answer it."""
        bound, native = self.slots.requests.get(slot), self.slots.native
        if not bound or not native or native.is_python_only:
            return
        bound.python_runs += 1
        # If it has failed where Python did not, a rule for an output's shape is false after all.
        failed = bound.native
        if not (failed.has_failed and failed.has_rules if failed else bound.python_runs == 2):
            return
        run = None if bound.measure or bound.uses_buffers else self.handler.native(call)
        layout = bound.invocation, bound.checked, bound.regions()
        example = None if failed else (call.request.checked, result)
        if run and (request := native.convert(run, *layout, example)):
            request.note_reply(None if is_reshaped else result)
            with self._lock:
                bound.native = request
                if self.slots.requests.get(slot) is bound:
                    native.set_request(slot, request)
        elif failed:
            failed.has_rules = False

    def release_memory(self, token: int) -> None:
        with self._lock:
            self.tokens.release(token)
            self._unbind(lambda invocation: token in invocation.tokens)

    def release_buffer(self, token: int) -> None:
        with self._lock:
            self._unbind(lambda invocation: any(pool.buffer == token for pool in invocation.pools))

    def unbind_all(self) -> None:
        with self._lock:
            self._unbind(lambda invocation: True)

    def empty_slot(self, slot: int) -> None:
        with self._lock:
            if request := self.slots.requests.get(slot):
                self.slots.remove(lambda other: other is request)

    def switch(self, client: ClientState, version: int) -> None:
        """Between calls: goes on with another version of the model."""
        handler = client.handler
        with self._lock:
            self._unbind(lambda invocation: True)
            if native := self.slots.native:
                native.add_counts(self.handler.counters, with_latencies=True)
                native.switch(handler.interface, handler.native_batcher)
                if handler.batches_at_once and not handler.native_batcher:
                    native.leave_to_python()
            self.client, self.handler, self.version = client, handler, version
            if self.uncollected is None:
                self.answering_version = version

    def abandon(self, posted: int) -> None:
        self.cancellation.is_abandoned = True
        self.leave_to_python()
        self.cancellation.cancel(posted)

    def leave_to_python(self) -> None:
        with self._lock:
            if self.slots.native:
                self.slots.native.leave_to_python()

    def add_native_counts(self, with_latencies: bool = False, is_closing: bool = False) -> None:
        with self._lock:
            if self.slots.native:
                self.slots.native.add_counts(self.handler.counters, with_latencies or is_closing)
            if is_closing:
                self.slots.native = None

    def _unbind(self, is_affected: Callable[[Invocation], bool]) -> None:
        self._releases += 1
        self.slots.remove(lambda request: is_affected(request.invocation))
