"""Answers the calls of a model of tensors, alone or in batches."""

import json
import logging
import os
import weakref
from collections.abc import Callable, Hashable, Sequence

from nnburst_shared.contract.types import COMMON_STATE, Array
from nnburst_shared.system.gpu_sharing import GpuPlace

from ... import control, native
from ...backends import Environment, Load, Program, RowAxes
from ...system.gate import Gate
from ...tensors import TensorHandle, TensorInfo
from ..handling.handler import Call, ClientState, Handler
from ..loop.batcher import NativeBatcher
from ..loop.request import NativeRun
from .batch_layout import plan_batches, unbatched_reason
from .batch_trial import BatchTrial
from .pairs import find_pairs, with_state
from .request import TensorClient, TensorRequest
from .stacking import Member
from .steps import SteppingClient
from .tried_stacking import TriedStacker
from .warming import warm

_log = logging.getLogger(__name__)

TensorCall = Call[TensorRequest]


class TensorHandler(Handler[TensorRequest]):
    engine: Program
    has_heavy_requests = True  # A binding keeps its latest results.

    def __init__(
        self,
        command: control.LoadModel,
        program: Program,
        environment: Environment,
        earlier: "TensorHandler | None",
    ) -> None:
        """`earlier` is the version that this one updates."""
        self.engine, self.file = program, command.file
        self.is_irreplaceable = program.is_irreplaceable
        self._registry = environment.registry
        self._pairs = pairs = find_pairs(program.interface, command.options.state, self.file.label)
        interface = with_state(program.interface, pairs) if pairs else program.interface
        # Bursts go on across an update, so it does not count as another loading.
        self._loading: str = earlier._loading if earlier else os.urandom(8).hex()
        if self.is_irreplaceable:
            facts = json.loads(interface.engine_json or "{}") | {COMMON_STATE: self._loading}
            interface = interface._replace(engine_json=json.dumps(facts))
        super().__init__(command.model, interface, environment.counters)
        self.counters.placement = dict(program.placement)
        self._stacker: TriedStacker | None = None
        self._members: weakref.WeakKeyDictionary[TensorRequest, Member | None]
        self._members = weakref.WeakKeyDictionary()
        self._gate = Gate() if program.updates_in_place else None
        """It keeps runs in Python apart from the moments at which the weights change."""
        self._version = 0
        """Of the name, from the first update in place on."""
        self._staged: Callable[[int], None] | None = None

    def allow_batches(
        self, command: control.LoadModel, at_once: int, earlier: "TensorHandler | None"
    ) -> None:
        """`at_once` is how many the thread budget has room for."""
        program, options = self.engine, command.options
        layout = plan_batches(program.interface, self._pairs, options, self.file.label)
        findings = program.follow_rows(axes := RowAxes(layout.input_rows, layout.output_rows))
        at_once, queues, batcher = program.batches_at_once or at_once, program.device_queues, None
        if options.pad:  # No graph shows that padding leaves an answer alone.
            findings = findings._replace(are_apart=False)
        elif native.path():
            batcher = NativeBatcher(axes, queues or at_once, shares_device=queues > 0)
        is_on_cpu = command.device == "cpu"
        trial = BatchTrial(findings, options.max_batch, is_on_cpu, self.counters, batcher)
        if earlier and earlier._stacker:
            trial.continue_from(earlier._stacker.trial)
        self._stacker = TriedStacker(program, layout, self._registry, trial)
        if not trial.unbatched_reason:
            self.batch_rows, self.batches_at_once = options.max_batch, at_once
            self.native_batcher, self.shares_device = batcher, queues > 0

    def open(self, earlier: ClientState | None) -> ClientState:
        assert earlier is None or isinstance(earlier, TensorClient)
        if self._pairs:
            return SteppingClient(self, self.engine, self._registry, earlier, self._pairs)
        return TensorClient(self, self.engine, self._registry, earlier)

    def batch_key(self, call: TensorCall) -> tuple[Hashable, int] | None:
        request, stacker = call.request, self._stacker
        assert stacker
        if not (member := self._members.get(request)):
            member = self._members[request] = stacker.describe(request)
        return member and (stacker.kind_of_call(member, request.client.state), member.rows)

    def execute(self, calls: Sequence[TensorCall]) -> None:
        if not self._gate:
            return self._execute(calls)
        with self._gate:
            for call in calls if self._version else ():
                call.note_version(self._version)
            return self._execute(calls)

    def native(self, call: TensorCall) -> NativeRun | None:
        return None if call.request.staged_inputs else call.request.native_run()

    def update_counters(self) -> None:
        super().update_counters()
        self.engine.count_gpu_memory(self.counters)

    def follow_load(self, load: Load) -> None:
        self.engine.follow_load(load)

    def release_memory(self) -> None:
        if self._stacker:
            self._stacker.runners.clear()
        self.engine.release_memory()

    def create_buffer(self, info: TensorInfo, place: GpuPlace | None) -> TensorHandle | None:
        if self._pairs:  # With `state`, every tensor is an array on the host.
            return None
        return self.engine.map_buffer(info, place) if place else self.engine.create_buffer(info)

    def obey(self, command: control.ModelCommand) -> object:
        match command:
            case control.Warm():
                warm(self.engine, self._registry)
            case control.Compile():
                return self.engine.compile()
            case control.CallEngine(_, function):
                return self.engine.call_engine(function)
            case control.StageWeights(_, weights, present) if self._gate:
                self._staged = None
                self._staged = self.engine.stage_weights(weights)
                # A burst that opens during the switch is told the new version too early.
                self._version = present if self._staged else self._version
                return bool(self._staged)
            case control.SwapWeights(_, version):
                self._swap_weights(version)
            case control.Inspect():
                reason = self.counters.unbatched_reason or unbatched_reason(
                    self.engine, self._pairs
                )
                return {pair.output.name: pair.input.name for pair in self._pairs}, reason
        return None

    def _swap_weights(self, version: int) -> None:
        put_in_place, self._staged = self._staged, None
        if version and put_in_place and self._gate:
            with self._gate.closed():
                if self._stacker:
                    self._stacker.trial.try_again()
                put_in_place(version)
                self._version = version

    def _execute(self, calls: Sequence[TensorCall]) -> None:
        call = calls[0]
        if len(calls) > 1 or (call.batch_kind and self.engine.rounds_shapes):
            return self._execute_together(calls)
        if self.batches_at_once:
            self.counters.count_batches(1)
        return call.reply(call.request.answer(call, None))

    def _execute_together(self, calls: Sequence[TensorCall]) -> None:
        ready = [call for call in calls if _take_turn(call)]
        try:
            results = self._run_together(ready) if ready else {}
            for call in calls:
                if (outputs := results.get(call)) is None:
                    call.run_apart()
                    continue
                try:
                    result = call.request.answer(call, outputs)
                except Exception as error:
                    call.fail(error)
                else:
                    call.reply(result, wakes_with_batch=len(results) > 1)
        finally:
            for call in ready if self._pairs else ():
                if state := call.request.client.state:
                    state.lock.release()

    def _run_together(self, calls: Sequence[TensorCall]) -> dict[TensorCall, Sequence[Array]]:
        """Empty if the batch fails. Each call then runs by itself, so only a bad one fails."""
        assert self._stacker
        entries = [(c.request, member) for c in calls if (member := self._members[c.request])]
        try:
            results = self._stacker.run(entries, calls[0].batch_kind)
        except Exception as error:
            _log.debug("a batch failed, and its calls run apart: %r", str(error))
            return {}
        # A trial that fails has been answered from lone runs.
        size = 1 if self.counters.unbatched_reason else len(calls)
        self.counters.count_batches(size, len(calls) // size)
        return dict(zip(calls, results, strict=True))


def _take_turn(call: TensorCall) -> bool:
    """Readies a call for a batch, and locks its state. After False, a lone run gives any error."""
    try:
        call.check_wanted()
        call.request.copy_inputs()
    except Exception:
        return False
    # Two calls with one state run one after the other.
    return not (state := call.request.client.state) or state.lock.acquire(blocking=False)
