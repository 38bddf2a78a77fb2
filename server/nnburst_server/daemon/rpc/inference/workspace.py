"""A workspace in the daemon, which runs the protocol's requests through a burst of its own."""

import itertools
import json
from collections.abc import Callable, Collection, Hashable
from functools import partial
from time import monotonic
from typing import cast

from nnburst_shared.calls import retry
from nnburst_shared.calls.layout import FIXED, GROWABLE, CallLayout, InputTensor, Region, pool_size
from nnburst_shared.calls.stakes import Stake
from nnburst_shared.calls.workspaces import (
    ABANDONED,
    CLOSED,
    FINISH,
    GIVE_UP,
    START,
    BaseWorkspace,
)
from nnburst_shared.contract import limits, wire
from nnburst_shared.contract.errors import (
    DeadObjectError,
    Error,
    MissedDeadlineError,
    OutputInsufficientSizeError,
    StateLostError,
    past_limit,
)
from nnburst_shared.contract.interfaces import check_same_interface, is_same_interface
from nnburst_shared.contract.types import ExecutionResult, Interface, Invocation, OutputShape, Pool
from nnburst_shared.system.segments import Segment

from ...clients.burst import BurstHandle
from ...clients.prepared_model import PreparedModelHandle
from . import regions
from .losses import Losses
from .messages import Answer, InferRequest, InferResult, RegionSlice
from .requesters import Requester

Prepare = Callable[[Callable[[], bool]], PreparedModelHandle]
"""Waits for the model for as long as its argument returns True."""


class InferenceWorkspace(BaseWorkspace[BurstHandle]):
    def __init__(
        self,
        first: InferRequest,
        prepare: Prepare,
        create_pool: Callable[[int], Segment],
        losses: Losses,
    ) -> None:
        super().__init__()
        self._name = first.name
        self.used_at = monotonic()
        self.has_started_a_run = False
        self._interface = first.interface
        self._prepare = prepare
        self._create_pool = create_pool
        self._has_state = False
        self._losses = losses
        self._stake = Stake()
        """In the state that all callers of its burst's model share."""
        self._pools: dict[Hashable, tuple[Segment, int]] = {}
        """The workspace's own pools, each with its token."""
        self._capacities: dict[str, int] = {}
        self._region_tokens: set[int] = set()
        self._sequences = itertools.count(1)

    @property
    def own_bytes(self) -> int:
        return sum(segment.size for segment, _ in self._pools.copy().values())

    @property
    def has_lost_worker(self) -> bool:
        return bool((burst := self.link.burst) and burst.worker.exit_reason)

    def run(self, request: InferRequest, deadline: int | None, caller: Requester) -> Answer:
        self.used_at = monotonic()
        if self.state is ABANDONED:
            self.reclaim(deadline)
        self.move(START)
        try:
            layout = self._copy_in(request)
            attempt = partial(self._attempt, layout, deadline, caller)
            try:
                result = attempt(retry.RUN)
            except (DeadObjectError, OutputInsufficientSizeError) as error:
                result = retry.retry(
                    error,
                    attempt=attempt,
                    make_room=partial(self._make_room, layout),
                    reconnect=partial(self._reconnect, deadline, caller),
                )
            self._has_state = self._interface.is_stateful
            version = burst.version if (burst := self.link.burst) else 0
            if self._stake.state:
                self._losses.note_answer(self._name, self._stake._replace(version=version))
            answer = Answer(self._copy_out(layout, result), version)
        except BaseException:
            self.move(GIVE_UP)
            raise
        finally:
            self.used_at = monotonic()
        self.move(FINISH)
        return answer

    def suits(self, interface: Interface) -> bool:
        """Whether it was made for this interface, or an equal one of another version."""
        if interface is not self._interface and is_same_interface(interface, self._interface):
            self._interface = interface
        return interface is self._interface

    def keep_only(self, registered: Collection[int]) -> None:
        """Has the worker unmap the regions whose tokens are not among these."""
        for token in self._region_tokens.copy().difference(registered):
            self._region_tokens.discard(token)
            self._release_token(token)

    def close(self) -> None:
        super().close()
        pools, self._pools = self._pools, {}
        for segment, _ in pools.values():
            segment.unlink()

    def _copy_in(self, request: InferRequest) -> CallLayout:
        inputs = [
            InputTensor(name, shape, len(data))
            if isinstance(data, bytes)
            else InputTensor(name, shape, data.length, _region_of(data))
            for name, (shape, data) in request.inputs.items()
        ]
        outputs = {name: part and _region_of(part) for name, part in request.outputs.items()}
        layout = CallLayout(self._interface, inputs, outputs)
        self._ensure_pool(FIXED, layout.fixed_size)
        for name, (_, data) in request.inputs.items():
            if isinstance(data, bytes):
                self._pools[FIXED][0].buf[layout.inputs[name].offset :][: len(data)] = data
        return layout

    def _attempt(
        self, layout: CallLayout, deadline: int | None, caller: Requester, mode: int
    ) -> ExecutionResult:
        if not self.link.burst:
            self._open(deadline, caller, is_after_crash=False)
        burst = self.link.burst
        assert burst, "only its own caller closes a workspace that is running"
        if self._stake.state and not burst.worker.exit_reason:
            self._losses.check_stake(self._name, self._stake)
        try:
            self._ensure_pool(GROWABLE, layout.place_growable(self._capacities))
        except Error:
            self._capacities = {}  # Or one result too large for /dev/shm would fail all others.
            raise
        inputs, outputs, pools = layout.arguments()
        named = [self._name_pool(pool) for pool in pools]
        tokens = tuple(token for _, token in named)
        invocation = Invocation(
            inputs, outputs, tuple(pool for pool, _ in named), tokens, growable_outputs=True
        )
        sequence = next(self._sequences)
        if not caller.add_callback(partial(burst.cancel, sequence)):
            raise MissedDeadlineError("the execution was cancelled")
        self.has_started_a_run = True
        return burst.execute(wire.encode_invocation(invocation), deadline, sequence, mode)

    def _make_room(self, layout: CallLayout, shapes: tuple[OutputShape, ...]) -> None:
        results = zip(self._interface.outputs, shapes, strict=True)
        inline = sum(shape.length for spec, shape in results if not layout.wanted.get(spec.name))
        if inline > limits.INLINE_TENSOR_BYTES:
            raise past_limit("bytes in a response", inline, limits.INLINE_TENSOR_BYTES)
        self._capacities = layout.grown(self._capacities, shapes)

    def _reconnect(self, deadline: int | None, caller: Requester) -> None:
        self.link.drop()
        if self._has_state:
            raise StateLostError(
                "the sequence's state went with its worker, or with its version; start anew"
            )
        self._open(deadline, caller, is_after_crash=True)

    def _copy_out(self, layout: CallLayout, result: ExecutionResult) -> dict[str, InferResult]:
        names = (spec.name for spec in self._interface.outputs)
        shapes, results = dict(zip(names, result.output_shapes, strict=True)), {}
        for name, own_region in layout.wanted.items():
            pool, start, _, _ = layout.outputs[name]
            end = start + shapes[name].length
            content = b"" if own_region else self._pools[pool][0].mapping[start:end]
            results[name] = InferResult(shapes[name], content)
        return results

    def _open(self, deadline: int | None, caller: Requester, is_after_crash: bool) -> None:
        # With a deadline it goes on for the next call, should this one run out of time.
        is_wanted = caller.is_active if deadline is None else lambda: self.state is not CLOSED
        self.link.open(partial(self._connect, is_wanted, is_after_crash), deadline)

    def _connect(self, is_wanted: Callable[[], bool], is_after_crash: bool) -> BurstHandle | None:
        prepared = self._prepare(is_wanted)
        try:
            check_same_interface(self._name, self._interface, found := prepared.replica.interface)
            self._stake = Stake.of(False, json.loads(found.engine_json or "{}"), prepared.version)
            return BurstHandle.open(prepared, False, True, None)
        except DeadObjectError:
            if not is_after_crash:  # Otherwise the call meets this again, as a crash of its own.
                raise
            return None
        finally:
            prepared.close()

    def _ensure_pool(self, kind: str, size: int) -> None:
        if size and (kind not in self._pools or self._pools[kind][0].size < size):
            if old := self._pools.pop(kind, None):
                self._release_token(old[1])
                old[0].unlink()
                del old  # So that its memory counts as free.
            self._pools[kind] = self._create_pool(pool_size(size)), next(regions.tokens)

    def _name_pool(self, pool: Hashable) -> tuple[Pool, int]:
        if own := self._pools.get(pool):
            return Pool(own[0].name, own[0].size), own[1]
        region = cast(regions.RegisteredRegion, pool)
        self._region_tokens.add(region.token)
        return region.pool, region.token

    def _release_token(self, token: int) -> None:
        if burst := self.link.burst:
            burst.release_memory(token, wait=False)


def _region_of(part: RegionSlice) -> Region:
    return Region(part.region, part.offset, part.length)
