"""Runs a .tflite model: with interpreters, and in the worker's C loop where that is possible."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import STRING
from nnburst_shared.contract.errors import GeneralFailureError, InvalidArgumentError
from nnburst_shared.contract.types import Array, ExecutionConfig, Interface

from ...native import NativeCall
from ...tensors import TensorHandle
from .. import Binding, Load, Program
from ..rows import RowAxes, RowFindings
from ..runner import FunctionRunner, Runner, RunnerOutputs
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
        self.row_follower: Callable[[RowAxes], RowFindings] = lambda axes: RowFindings()
        self.compiled: CompiledModels | None = None
        self.idle: deque[Interpreter] = deque()
        self._new_interpreter = new_interpreter
        self._threads = threads
        self._in_order = threading.Lock() if interface.is_stateful else None

    def with_own_state(self) -> "LiteRtProgram":
        return LiteRtProgram(self.interface, self._new_interpreter, self._threads)

    def reset(self) -> None:
        if self._in_order:
            with self._in_order:
                self.idle.clear()  # Only a new interpreter resets every kind of state.

    def release_memory(self) -> None:
        if not self._in_order:  # An interpreter keeps the tensors of its latest run.
            self.idle = deque()

    def follow_rows(self, axes: RowAxes) -> RowFindings:
        return self.row_follower(axes)

    def runner(
        self, inputs: Sequence[str], outputs: RunnerOutputs, config: ExecutionConfig
    ) -> Runner:
        def run(feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
            return list(map(_with_text, wanted, self.run(feeds, wanted)))

        return FunctionRunner(run, outputs)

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
        idle, kept = self.idle, None  # The deque is replaced when the threads change.
        with suppress(IndexError):
            kept = idle.pop()
        while True:
            runner = kept or self._new_interpreter(self._threads)
            try:
                results = runner.run(feeds, wanted)
            except (RuntimeError, ValueError) as error:
                if self._in_order:
                    idle.append(runner)
                elif kept:  # Its delegate may be stuck with earlier shapes. A new one is the judge.
                    kept = None
                    continue
                raise self._failure(feeds, error) from None
            idle.append(runner)
            return results

    def _failure(self, feeds: Mapping[str, Array], error: Exception) -> InvalidArgumentError:
        given = ", ".join(f"{name!r} {array.shape}" for name, array in feeds.items())
        unexpected = [
            shapes.mismatch("input", spec, feeds[spec.name].shape)
            for spec in self.interface.inputs
            if not shapes.agree(spec.shape or (), feeds[spec.name].shape)
        ]
        return InvalidArgumentError(
            "; ".join([*unexpected, f"the model failed on {given}: {error}"])
        )


class _LiteRtBinding(Binding):
    def __init__(self, program: LiteRtProgram, feeds: dict[str, Array], wanted: list[str]) -> None:
        self._program, self._feeds, self._wanted = program, feeds, wanted
        specs = *program.interface.inputs, *program.interface.outputs
        self._has_strings = any(spec.dtype.hasobject for spec in specs)

    def run(self) -> Sequence[Array] | None:
        results = self._program.run(self._feeds, self._wanted)
        if self._has_strings:
            return list(map(_with_text, self._wanted, results))
        return results

    def native_call(self) -> NativeCall | None:
        compiled = self._program.compiled
        return compiled.native_call(self._feeds) if compiled else None


def _with_text(name: str, array: Array) -> Array:
    try:
        return (
            np.vectorize(bytes.decode, otypes=[STRING])(array) if array.dtype.hasobject else array
        )
    except UnicodeDecodeError as error:
        raise GeneralFailureError(
            f"output {name!r} holds bytes that are no UTF-8: {error}"
        ) from None
