"""Runs a model through the C API: from Python, and from the worker's C loop."""

import ctypes
import functools
import weakref
from collections.abc import Mapping, Sequence
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from nnburst_shared.contract.types import Array, ExecutionConfig, Interface
from nnburst_shared.system.raw_tensors import onnx_type

from ...native import NativeCall
from ...tensors import TensorHandle
from .. import Binding, Load
from . import c_api
from .c_session import extents_of
from .execution import BaseOnnxProgram
from .session import run_error
from .sessions import Sessions
from .settings import run_settings

_FUNCTIONS_OF_THE_LOOP = (  # `OnnxApi` in onnx_runtime.c
    "Run",
    "CreateTensorWithDataAsOrtValue",
    "GetTensorMutableData",
    "GetTensorTypeAndShape",
    "GetDimensionsCount",
    "GetDimensions",
    "ReleaseTensorTypeAndShapeInfo",
    "ReleaseValue",
    "ReleaseStatus",
)


class COnnxProgram(BaseOnnxProgram):
    def __init__(self, sessions: Sessions, interface: Interface) -> None:
        super().__init__(interface)
        self.sessions = sessions

    def follow_load(self, load: Load) -> None:
        self.sessions.follow_load(load)

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        return _Binding(self, inputs, outputs, config)


class _OnnxCall(Structure):
    """As in onnx_runtime.c. It frees its options and its values."""

    _fields_ = (
        ("api", POINTER(c_void_p)),
        ("sessions", POINTER(c_void_p)),
        ("run_options", c_void_p),
        ("names", POINTER(c_char_p)),
        ("element_types", POINTER(c_int)),
        ("values", POINTER(c_void_p)),
    )

    def __init__(
        self,
        sessions: Sessions,
        tensors: Sequence[tuple[str, np.dtype[Any]]],
        config: ExecutionConfig,
    ) -> None:
        given, entries = run_settings(config)
        count, options = len(tensors), c_api.get("CreateRunOptions")
        c_api.call("RunOptionsSetRunLogSeverityLevel", options, given.log_severity_level)
        c_api.call("RunOptionsSetRunLogVerbosityLevel", options, given.log_verbosity_level)
        c_api.call("RunOptionsSetRunTag", options, given.logid.encode())
        for key, value in entries.items():
            c_api.call("AddRunConfigEntry", options, key.encode(), value.encode())
        names = (c_char_p * count)(*(name.encode() for name, _ in tensors))
        types = (c_int * count)(*(onnx_type(dtype) for _, dtype in tensors))
        values = (c_void_p * count)()
        super().__init__(_loop_api(), sessions.of_executor, options, names, types, values)
        self._sessions = sessions
        weakref.finalize(self, _release, options, values)

    def cancel(self) -> None:
        c_api.call("RunOptionsSetTerminate", self.run_options)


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
        self._call = call = _OnnxCall(program.sessions, self._tensors, config)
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
            _release(None, values)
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
        call = _OnnxCall(program.sessions, self._tensors, self._config)
        threads = program.sessions.uses_threads
        return NativeCall(
            "run_onnx", call, threads, interface._replace(outputs=outputs), call.cancel
        )


@functools.cache
def _loop_api() -> "ctypes.Array[c_void_p]":
    fields = *map(c_api.address_of, _FUNCTIONS_OF_THE_LOOP), c_api.cpu_memory()
    return (c_void_p * len(fields))(*fields)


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


def _release(options: int | None, values: "ctypes.Array[c_void_p]") -> None:
    c_api.release("RunOptions", options)
    for value in filter(None, values):
        c_api.release("Value", value)
