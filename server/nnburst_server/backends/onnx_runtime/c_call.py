"""What onnx_runtime.c needs for a run: the API, the names and types, and the options."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_int, c_void_p
from typing import Any

import numpy as np

from nnburst_shared.contract.types import ExecutionConfig
from nnburst_shared.system.raw_tensors import onnx_type

from . import c_api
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


class OnnxCall(Structure):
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
        weakref.finalize(self, release_values, options, values)

    def cancel(self) -> None:
        c_api.call("RunOptionsSetTerminate", self.run_options)


@functools.cache
def _loop_api() -> "ctypes.Array[c_void_p]":
    fields = *map(c_api.address_of, _FUNCTIONS_OF_THE_LOOP), c_api.cpu_memory()
    return (c_void_p * len(fields))(*fields)


def release_values(options: int | None, values: "ctypes.Array[c_void_p]") -> None:
    c_api.release("RunOptions", options)
    for value in filter(None, values):
        c_api.release("Value", value)
