"""Runs a model through the C API: from Python, and from the worker's C loop."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_int64, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from nnburst_shared.contract.types import Array, ExecutionConfig, Interface

from ...native import NativeCall
from ...tensors import TensorHandle
from .. import Binding, Load
from ..runner import Runner, RunnerOutputs
from . import arena, c_api
from .c_call import OnnxCall, release_values
from .c_runner import COnnxRunner
from .c_session import extents_of
from .execution import BaseOnnxProgram
from .session import run_error
from .sessions import Sessions


class COnnxProgram(BaseOnnxProgram):
    def __init__(self, sessions: Sessions, interface: Interface) -> None:
        super().__init__(interface)
        self.sessions = sessions

    def follow_load(self, load: Load) -> None:
        self.sessions.follow_load(load)

    def release_memory(self) -> None:
        for session in self.sessions.all:
            arena.shrink_c_session(session.address, self.interface.outputs[0].name)

    def runner(
        self, inputs: Sequence[str], outputs: RunnerOutputs, config: ExecutionConfig
    ) -> Runner:
        return COnnxRunner(self.sessions, self.interface, inputs, outputs, config)

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        return _Binding(self, inputs, outputs, config)


class _Binding(Binding):
    def __init__(
        self,
        program: COnnxProgram,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> None:
        self._program = program
        self._config = config
        self._feeds = feeds = {name: handle.array for name, handle in inputs.items()}
        self._dtypes = {name: program.output_dtypes[name] for name in outputs}
        self._tensors = [*((name, a.dtype) for name, a in feeds.items()), *self._dtypes.items()]
        self._call = call = OnnxCall(program.sessions, self._tensors, config)
        # The engine never writes an output that is just an input.
        targets = [handle.array for name, handle in outputs.items() if handle and name not in feeds]
        self._targets = targets if len(targets) == len(outputs) else []
        for at, array in enumerate((*feeds.values(), *self._targets)):
            call.values[at] = _wrap(array, call.element_types[at])
        after_inputs = len(feeds) * ctypes.sizeof(c_void_p)
        names, values = (ctypes.addressof(p.contents) for p in (call.names, call.values))
        self._arguments = (
            call.run_options,
            names,
            values,
            len(feeds),
            names + after_inputs,
            len(outputs),
        )
        self._target_values = values + after_inputs

    def run(self) -> Sequence[Array] | None:
        program = self._program
        session = program.sessions.current
        if is_in_place := self._targets and program.declares_true_shapes:
            try:
                c_api.call("Run", session.address, *self._arguments, self._target_values)
                return None
            except c_api.EngineError:
                pass  # A real failure, or an output that is not as declared. The next run tells.
        values = (c_void_p * len(self._dtypes))()
        try:
            c_api.call("Run", session.address, *self._arguments, values)
            results = list(map(_copy, values, self._dtypes.values()))
        except c_api.EngineError as error:
            raise run_error(error, self._feeds) from None
        finally:
            release_values(None, values)
        if is_in_place:
            program.declares_true_shapes = False
        return results

    def cancel(self) -> None:
        self._call.cancel()

    def native_call(self) -> NativeCall:
        program, interface = self._program, self._program.interface
        outputs = tuple(
            spec
            if program.declares_true_shapes and spec.name not in self._feeds
            else replace(spec, shape=None)
            for spec in interface.outputs
        )
        call = OnnxCall(program.sessions, self._tensors, self._config)
        threads = program.sessions.uses_threads
        interface = interface._replace(outputs=outputs)
        return NativeCall("run_onnx", call, threads, interface, call.cancel, "run_stacked")


def _wrap(array: Array, element_type: int) -> int:
    extents = (c_int64 * array.ndim)(*array.shape)
    memory = c_api.cpu_memory(), array.ctypes.data, array.nbytes
    return c_api.get("CreateTensorWithDataAsOrtValue", *memory, extents, array.ndim, element_type)


def _copy(value: int, dtype: np.dtype[Any]) -> Array:
    info = c_api.get("GetTensorTypeAndShape", value)
    try:
        array = np.empty(extents_of(info), dtype)
    finally:
        c_api.release("TensorTypeAndShapeInfo", info)
    ctypes.memmove(array.ctypes.data, c_api.get("GetTensorMutableData", value), array.nbytes)
    return array
