"""A program's runners, and a runner for a backend that only binds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.contract.types import Array, ExecutionConfig, Shape

from ...backends import Binding, Program
from ...backends.runner import Runner, RunnerOutputs
from ...tensors import HOST, FactoryRegistry, TensorHandle, TensorInfo

_MOST_KEYS = 16
_MOST_STAGINGS = 64
_MOST_STAGED_BYTES = 256 << 20


class RunnerKey(NamedTuple):
    inputs: tuple[str, ...]
    outputs: RunnerOutputs
    config: ExecutionConfig


class Runners:
    """Keeps those that are idle. Any thread may take one."""

    def __init__(self, program: Program, registry: FactoryRegistry) -> None:
        self._program = program
        self._registry = registry
        self._idle: dict[RunnerKey, list[Runner]] = {}

    def take(self, key: RunnerKey) -> Runner:
        try:
            return self._idle[key].pop()
        except LookupError:
            return self._program.runner(*key) or _StagingRunner(self._program, self._registry, key)

    def give_back(self, key: RunnerKey, runner: Runner) -> None:
        if len(self._idle) > _MOST_KEYS:
            self.clear()
        self._idle.setdefault(key, []).append(runner)

    def clear(self) -> None:
        self._idle = {}


class _StagingRunner(Runner):
    """Copies the inputs to tensors that it has bound for their shapes."""

    def __init__(self, program: Program, registry: FactoryRegistry, key: RunnerKey) -> None:
        self._program = program
        self._factory = registry.edge(HOST, HOST)[1]
        self._config = key.config
        self._asked = key.outputs.read + key.outputs.kept
        self._outputs = [s.name for s in program.interface.outputs if s.name in self._asked]
        self._stagings: dict[tuple[Shape, ...], tuple[list[TensorHandle], Binding]] = {}
        self._staged_bytes = 0
        self._running: Binding | None = None
        self._is_cancelled = False

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        shapes = tuple(array.shape for array in feeds.values())
        handles, binding = self._stagings.get(shapes) or self._stage(feeds, shapes)
        for handle, array in zip(handles, feeds.values(), strict=True):
            handle.array[...] = array
        self._running = binding
        if self._is_cancelled:
            raise MissedDeadlineError("the execution was cancelled")
        # Copied, since an output may be a view of the staging, or the binding's own memory.
        results = {n: a.copy() for n, a in zip(self._outputs, binding.run() or (), strict=True)}
        return [results[name] for name in self._asked]

    def cancel(self) -> None:
        self._is_cancelled = True
        if binding := self._running:
            binding.cancel()

    def _stage(
        self, feeds: Mapping[str, Array], shapes: tuple[Shape, ...]
    ) -> tuple[list[TensorHandle], Binding]:
        if len(self._stagings) >= _MOST_STAGINGS or self._staged_bytes > _MOST_STAGED_BYTES:
            self._stagings, self._staged_bytes = {}, 0
        inputs = {}
        for name, array in feeds.items():
            inputs[name] = TensorHandle(self._factory, TensorInfo(array.dtype, array.shape))
            inputs[name].allocate()
            self._staged_bytes += array.nbytes
        binding = self._program.bind(inputs, dict.fromkeys(self._outputs), self._config)
        staging = self._stagings[shapes] = list(inputs.values()), binding
        return staging
