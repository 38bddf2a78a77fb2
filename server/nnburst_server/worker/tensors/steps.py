"""Calls with `state`. Each is a step, which takes the client's state and gives the next."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnburst_shared.channel.mailbox import COLLECT, RUN, RUN_ALONE
from nnburst_shared.contract.errors import Error, MissedDeadlineError
from nnburst_shared.contract.types import Array, ExecutionResult

from ...backends import Binding, Program
from ...backends.runner import Runner, RunnerOutputs, Value
from ...tensors import HOST, FactoryRegistry, TensorHandle, TensorInfo
from ..handling.handler import BurstProgress, Call, Handler
from ..handling.request import Request, RequestSource
from ..loop.request import NativeRun
from ..loop.state import NativeState
from .carried_state import CarriedState, Step
from .pairs import StatePair
from .request import TensorClient, TensorRequest
from .runners import RunnerKey, Runners


class SteppingClient(TensorClient):
    state: CarriedState

    def __init__(
        self,
        handler: Handler[Any],
        program: Program,
        registry: FactoryRegistry,
        earlier: TensorClient | None,
        pairs: Sequence[StatePair],
    ) -> None:
        super().__init__(handler, program, registry, earlier)
        self.runners = Runners(self.program, registry)
        if earlier and earlier.state:
            self.state = earlier.state
            self.state.count_in(handler.counters)
        else:
            self.state = CarriedState(program.interface, pairs, handler.counters)

    def bind(self, source: RequestSource) -> "StepRequest":
        return StepRequest(source, self)

    def note_call(self, burst: BurstProgress, mode: int) -> None:
        """Notes whether the client got the results of this burst's last step."""
        if not (step := self.state.latest_steps.get(burst)):
            return
        step.leave_loop()
        step.was_given_up |= step.sequence == burst.sequence  # It ran in C, but got no reply.
        if burst.has_uncollected_results and not step.is_given_up():
            step.was_given_up = mode in (RUN, RUN_ALONE)
            if mode == COLLECT:  # The client may give up this call too.
                step.sequence = burst.sequence
        else:
            step.is_given_up()  # It remembers, before the marks move on.

    def release_memory(self) -> None:
        super().release_memory()
        self.runners.clear()

    def reset(self) -> None:
        super().reset()
        self.state.reset()

    def close(self) -> None:
        self.state.close()


class StepRequest(TensorRequest):
    client: SteppingClient
    _binding: "_StepBinding"

    @property
    def runner_key(self) -> RunnerKey:
        return self._binding.key

    def answer(self, call: Call[Request], outputs: Sequence[Array] | None) -> ExecutionResult:
        if outputs is not None:  # The batch holds the lock.
            return self._step(call, outputs)
        with self.client.state.lock:
            return self._step(call, None)

    def native_run(self) -> NativeRun | None:
        """With room for the state, if the loop can keep that."""
        client, state, (_, (wanted, kept), config) = self.client, self.client.state, self.runner_key
        names = [pair.input.name for pair in state.pairs]
        is_touched = self.inputs.keys() & names or set(wanted) & set(kept)
        if is_touched or not (like := state.values_for_loop()):
            return None
        factory = client.registry.edge(HOST, HOST)[1]
        room = [TensorHandle(factory, TensorInfo(array.dtype, array.shape)) for array in like]
        for handle in room:
            handle.allocate()
        inputs = self.inputs | dict(zip(names, room, strict=True))
        try:
            call = client.program.bind(inputs, dict.fromkeys(wanted + kept), config).native_call()
        except Exception:  # Its runner works, so the calls just stay in Python.
            return None
        return NativeRun(call, NativeState(state.pairs, room)) if call else None

    def _bind(self, outputs: Mapping[str, TensorHandle | None]) -> Binding:
        client, pairs = self.client, self.client.state.pairs
        fed = {*self.inputs, *(pair.input.name for pair in pairs)}
        inputs = tuple(spec.name for spec in client.program.interface.inputs if spec.name in fed)
        results = RunnerOutputs(tuple(outputs), tuple(pair.output.name for pair in pairs))
        given = {name: handle.array for name, handle in self.inputs.items()}
        return _StepBinding(client, given, RunnerKey(inputs, results, self.invocation.config))

    def _step(self, call: Call[Request], outputs: Sequence[Array] | None) -> ExecutionResult:
        """The state advances only if the client gets the results."""
        state, burst, binding = self.client.state, call.burst, self._binding
        try:
            result = super().answer(call, outputs)
            is_stored = all(shape.is_sufficient for shape in result.output_shapes)
            if is_stored or burst.has_uncollected_results:
                call.check_wanted()
                step = state.latest_steps[burst] = Step(burst.given_up, burst.sequence)
                state.advance(self.next_state or binding.next_state, step)
                if is_stored and (request := self.in_loop) and request.state:
                    state.lend(request.state)
        finally:
            self.next_state = binding.next_state = ()
        return result


class _StepBinding(Binding):
    """It binds nothing in the engine, so it costs little when every call has new shapes."""

    def __init__(self, client: SteppingClient, given: Mapping[str, Array], key: RunnerKey) -> None:
        self.key = key
        self.next_state: Sequence[Value] = ()
        self._state, self._runners = client.state, client.runners
        self._given = given
        self._state_names = [pair.input.name for pair in client.state.pairs]
        self._running: Runner | None = None
        self._is_cancelled = False

    def run(self) -> Sequence[Array] | None:
        given, key = self._given, self.key
        state = dict(zip(self._state_names, self._state.inputs_for(given), strict=True))
        self._running = runner = self._runners.take(key)
        try:
            if self._is_cancelled:
                raise MissedDeadlineError("the execution was cancelled")
            results = runner.run({n: state[n] if n in state else given[n] for n in key.inputs})
        except Error as error:
            if self._state.values or state.keys() <= given.keys():
                raise
            raise type(error)(f"{error}; if the first state is not zeros, pass it") from None
        finally:
            self._running = None
            if not self._is_cancelled:
                self._runners.give_back(key, runner)
        read = len(key.outputs.read)
        self.next_state = [_own(value, given) for value in results[read:]]
        return results[:read]

    def cancel(self) -> None:
        self._is_cancelled = True
        if runner := self._running:
            runner.cancel()


def _own(value: Value, given: Mapping[str, Array]) -> Value:
    """An output may be a view of an input, which the client will overwrite."""
    is_array = isinstance(value, np.ndarray)
    is_view = is_array and any(np.may_share_memory(value, array) for array in given.values())
    return value.copy() if is_view else value
