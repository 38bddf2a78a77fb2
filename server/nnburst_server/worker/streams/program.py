"""Any backend's program, with `state`."""

from collections.abc import Mapping, Sequence

import numpy as np

from nnburst_shared.contract.errors import Error, MissedDeadlineError
from nnburst_shared.contract.types import Array, ExecutionConfig

from ...backends import Binding, Load, Program
from ...backends.runner import Runner, RunnerOutputs, Value
from ...counters import Counters
from ...native import NativeCall
from ...tensors import HOST, FactoryRegistry, TensorHandle, TensorInfo
from ..runners import RunnerKey, Runners
from .native_state import NativeState
from .pairs import StatePair, with_state
from .stream import Stream


class StreamingProgram(Program):
    """Stands for the model. Each client gets a program of its own from it."""

    def __init__(
        self,
        engine: Program,
        pairs: Sequence[StatePair],
        registry: FactoryRegistry,
        counters: Counters,
    ) -> None:
        self.interface = with_state(engine.interface, pairs)
        self.placement = engine.placement
        self.engine = engine
        self._pairs = pairs
        self._registry = registry
        self._counters = counters

    def with_own_state(self) -> "StreamProgram":
        engine = self.engine.with_own_state() if self.engine.interface.is_stateful else self.engine
        return StreamProgram(engine, self._pairs, self._registry, self._counters)

    def follow_load(self, load: Load) -> None:
        self.engine.follow_load(load)

    def release_memory(self) -> None:
        self.engine.release_memory()

    def call_engine(self, function: str) -> object:
        return self.engine.call_engine(function)

    def compile(self) -> bytes:
        return self.engine.compile()

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        raise NotImplementedError


class StreamProgram(StreamingProgram):
    def __init__(
        self,
        engine: Program,
        pairs: Sequence[StatePair],
        registry: FactoryRegistry,
        counters: Counters,
    ) -> None:
        super().__init__(engine, pairs, registry, counters)
        self.stream = Stream(engine.interface, pairs, counters)
        self.runners = Runners(engine, registry)

    def allocate_like(self, array: Array) -> TensorHandle:
        factory = self._registry.edge(HOST, HOST)[1]
        (handle := TensorHandle(factory, TensorInfo(array.dtype, array.shape))).allocate()
        return handle

    def reset(self) -> None:
        self.stream.reset()
        if self.engine.interface.is_stateful:
            self.engine.reset()

    def take_over_state(self, earlier: Program) -> None:
        assert isinstance(earlier, StreamProgram)
        self.stream.close()
        self.stream = earlier.stream
        self.stream.count_in(self._counters)
        if self.engine.interface.is_stateful:
            self.engine.take_over_state(earlier.engine)

    def release_memory(self) -> None:
        self.runners.clear()

    def drop_state(self) -> None:
        self.stream.close()

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        return StreamBinding(self, inputs, tuple(outputs), config)


class StreamBinding(Binding):
    """It binds nothing in the engine, so it costs little when every call has new shapes."""

    def __init__(
        self,
        program: StreamProgram,
        handles: Mapping[str, TensorHandle],
        wanted: tuple[str, ...],
        config: ExecutionConfig,
    ) -> None:
        self.next_state: Sequence[Value] = ()
        """From its latest run, until the stream has taken it."""
        self._stream = stream = program.stream
        self._runners = program.runners
        self._program = program
        self._handles = handles
        self._given = given = {name: handle.array for name, handle in handles.items()}
        self._state_names = [pair.input.name for pair in stream.pairs]
        fed = {*given, *self._state_names}
        inputs = tuple(spec.name for spec in program.interface.inputs if spec.name in fed)
        kept = tuple(pair.output.name for pair in stream.pairs)
        self.runner_key = RunnerKey(inputs, RunnerOutputs(wanted, kept), config)
        self._running: Runner | None = None
        self._is_cancelled = False

    def run(self) -> Sequence[Array] | None:
        given, key = self._given, self.runner_key
        state = dict(zip(self._state_names, self._stream.state_for(given), strict=True))
        self._running = runner = self._runners.take(key)
        try:
            if self._is_cancelled:
                raise MissedDeadlineError("the execution was cancelled")
            results = runner.run({n: state[n] if n in state else given[n] for n in key.inputs})
        except Error as error:
            if self._stream.state or state.keys() <= given.keys():
                raise
            raise type(error)(f"{error}; if the first state is not zeros, pass it") from None
        finally:
            self._running = None
            if not self._is_cancelled:
                self._runners.give_back(key, runner)
        read = len(key.outputs.read)
        self.next_state = [_own(value, given) for value in results[read:]]
        return results[:read]

    def native_step(self) -> tuple[NativeCall, NativeState] | None:
        """The same run for the C loop, with room for the state, if the loop can keep that."""
        program, (_, (wanted, kept), config) = self._program, self.runner_key
        is_touched = self._given.keys() & self._state_names or set(wanted) & set(kept)
        if is_touched or not (like := self._stream.state_for_loop()):
            return None
        state = dict(zip(self._state_names, map(program.allocate_like, like), strict=True))
        inputs, outputs = {**self._handles, **state}, dict.fromkeys(wanted + kept)
        try:
            call = program.engine.bind(inputs, outputs, config).native_call()
        except Exception:  # Its runner works, so the calls just stay in Python.
            return None
        if not call:
            return None
        return call, NativeState(self._stream.pairs, list(state.values()))

    def cancel(self) -> None:
        self._is_cancelled = True
        if runner := self._running:
            runner.cancel()


def _own(value: Value, given: Mapping[str, Array]) -> Value:
    """An output may be a view of an input, which the client will overwrite."""
    is_array = isinstance(value, np.ndarray)
    is_view = is_array and any(np.may_share_memory(value, array) for array in given.values())
    return value.copy() if is_view else value
