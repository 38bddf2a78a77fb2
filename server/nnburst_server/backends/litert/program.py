"""Runs a .tflite model: with interpreters, and in the worker's C loop where that is possible."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnburst_shared.contract.elements import STRING
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Array, ExecutionConfig, Interface

from ...native import NativeCall
from ...tensors import TensorHandle
from .. import Binding, Load, Program
from .compiled import CompiledModels
from .interpreter import Interpreter


class LiteRtProgram(Program):
    """Has an interpreter for each concurrent call, or just one if the model has state.

    `new_interpreter` takes a number of threads.
    """

    def __init__(
        self, interface: Interface, new_interpreter: Callable[[int], Interpreter], threads: int
    ) -> None:
        self.interface = interface
        self.compiled: CompiledModels | None = None
        self.idle: deque[Interpreter] = deque()
        self._new_interpreter = new_interpreter
        self._threads = threads
        self._in_order = threading.Lock() if interface.is_stateful else None

    def with_own_state(self) -> Program:
        return LiteRtProgram(self.interface, self._new_interpreter, self._threads)

    def reset(self) -> None:
        if self._in_order:
            with self._in_order:
                self.idle.clear()  # Only a new interpreter resets every kind of state.

    def follow_load(self, load: Load) -> None:
        if load.threads != self._threads:
            self._threads, self.idle = load.threads, deque()
        if self.compiled:
            self.compiled.follow_load(load, self.run)

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        return _LiteRtBinding(
            self, {name: handle.array for name, handle in inputs.items()}, list(outputs)
        )

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
        if not self._in_order:
            return self._run(feeds, wanted)
        with self._in_order:
            return self._run(feeds, wanted)

    def _run(self, feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
        idle = self.idle  # It is replaced when the threads change.
        try:
            runner = idle.pop()
        except IndexError:
            runner = self._new_interpreter(self._threads)
        try:
            return runner.run(feeds, wanted)
        except (RuntimeError, ValueError) as error:
            shapes = ", ".join(f"{name!r} {array.shape}" for name, array in feeds.items())
            raise InvalidArgumentError(f"the model failed on {shapes}: {error}") from None
        finally:
            idle.append(runner)


class _LiteRtBinding(Binding):
    def __init__(self, program: LiteRtProgram, feeds: dict[str, Array], wanted: list[str]) -> None:
        self._program, self._feeds, self._wanted = program, feeds, wanted
        specs = *program.interface.inputs, *program.interface.outputs
        self._has_strings = any(spec.dtype.hasobject for spec in specs)

    def run(self) -> Sequence[Array] | None:
        results = self._program.run(self._feeds, self._wanted)
        if self._has_strings:
            decode = np.vectorize(bytes.decode, otypes=[STRING])
            return [decode(array) if array.dtype.hasobject else array for array in results]
        return results

    def native_call(self) -> NativeCall | None:
        compiled = self._program.compiled
        return compiled.native_call(self._feeds) if compiled else None
