"""ONNX Runtime's C API, through ctypes.

The wheel has no headers, but the API is a table that only grows, so entries are found by position.
The table is that of the Python module itself. So there is one copy of the engine in the process,
and a SessionOptions made in Python can be used here.
"""

import ctypes
import functools
import logging
import os
from ctypes import POINTER, byref, c_void_p
from typing import Any

import onnxruntime as ort

from nnburst_shared.contract.onnx_statuses import status_name

from ... import native

_VERSION = 17
_POSITIONS = {
    "GetErrorCode": 1,
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "CreateSession": 7,
    "Run": 9,
    "CloneSessionOptions": 12,
    "SessionGetInputCount": 30,
    "SessionGetOutputCount": 31,
    "SessionGetOverridableInitializerCount": 32,
    "SessionGetInputTypeInfo": 33,
    "SessionGetOutputTypeInfo": 34,
    "SessionGetOverridableInitializerTypeInfo": 35,
    "SessionGetInputName": 36,
    "SessionGetOutputName": 37,
    "SessionGetOverridableInitializerName": 38,
    "CreateRunOptions": 39,
    "RunOptionsSetRunLogVerbosityLevel": 40,
    "RunOptionsSetRunLogSeverityLevel": 41,
    "RunOptionsSetRunTag": 42,
    "RunOptionsSetTerminate": 46,
    "CreateTensorWithDataAsOrtValue": 49,
    "GetTensorMutableData": 51,
    "CastTypeInfoToTensorInfo": 55,
    "GetOnnxTypeFromTypeInfo": 56,
    "GetTensorElementType": 60,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetSymbolicDimensions": 63,
    "GetTensorTypeAndShape": 65,
    "CreateCpuMemoryInfo": 69,
    "AllocatorAlloc": 75,
    "AllocatorFree": 76,
    "GetAllocatorWithDefaultOptions": 78,
    "ReleaseStatus": 93,
    "ReleaseMemoryInfo": 94,
    "ReleaseSession": 95,
    "ReleaseValue": 96,
    "ReleaseRunOptions": 97,
    "ReleaseTypeInfo": 98,
    "ReleaseTensorTypeAndShapeInfo": 99,
    "ReleaseSessionOptions": 100,
    "SessionGetModelMetadata": 111,
    "ModelMetadataGetProducerName": 112,
    "ModelMetadataGetGraphName": 113,
    "ModelMetadataGetDomain": 114,
    "ModelMetadataGetDescription": 115,
    "ModelMetadataLookupCustomMetadataMap": 116,
    "ModelMetadataGetVersion": 117,
    "ReleaseModelMetadata": 118,
    "ModelMetadataGetCustomMetadataMapKeys": 123,
    "CreateAllocator": 131,
    "ReleaseAllocator": 132,
    "ModelMetadataGetGraphDescription": 158,
    "AddRunConfigEntry": 165,
    "RunAsync": 260,
}
_INVALID_ARGUMENT = 2
_WARNING_LEVEL = 2
_log = logging.getLogger(__name__)


class EngineError(Exception):
    def __init__(self, code: int, message: str) -> None:
        # As the Python module words it, so that a client can tell the engine's class of error.
        super().__init__(f"[ONNXRuntimeError] : {code} : {status_name(code)} : {message}")
        self.is_invalid_argument = code == _INVALID_ARGUMENT


@functools.cache
def is_usable() -> bool:
    """False without the C library, or with an engine that hides its API or has changed it."""
    try:
        return bool(native.path() and _table())
    except Exception as error:
        _log.info("ONNX models run in Python, since the C API cannot be found: %r", error)
        return False


def address_of(name: str) -> int:
    address: int = _table()[_POSITIONS[name]]
    return address


def call(name: str, *arguments: Any) -> None:
    """Calls a function that returns a status. Raises EngineError."""
    check(_function(name, len(arguments))(*arguments))


def check(status: int | None) -> None:
    if status:
        code = _function("GetErrorCode", 1)(status) or 0
        message = ctypes.string_at(_function("GetErrorMessage", 1)(status))
        release("Status", status)
        raise EngineError(code & 0xFFFFFFFF, message.decode(errors="replace"))


def get(name: str, *arguments: Any, kind: Any = c_void_p) -> int:
    """Calls a function whose last argument takes its result."""
    call(name, *arguments, byref(result := kind()))
    return result.value or 0


def release(kind: str, address: int | None) -> None:
    _function(f"Release{kind}", 1, True)(address)


def take_text(address: int) -> bytes:
    """Returns a string that the engine has allocated, and frees it."""
    text = ctypes.string_at(address)
    call("AllocatorFree", allocator(), address)
    return text


def open_session(path: str, settings: ort.SessionOptions) -> int:
    options = get("CloneSessionOptions", _register(settings)[0])
    try:
        return get("CreateSession", _environment(), os.fsencode(path), options)
    finally:
        release("SessionOptions", options)


@functools.cache
def allocator() -> int:
    return get("GetAllocatorWithDefaultOptions")


@functools.cache
def cpu_memory() -> int:
    return get("CreateCpuMemoryInfo", 0, 0)


@functools.cache
def _environment() -> int:
    return get("CreateEnv", _WARNING_LEVEL, b"nnburst")


def _register(settings: ort.SessionOptions) -> tuple[int, int]:
    """Returns the addresses of `settings` and of the API's base. onnx_runtime.c says how."""
    settings.register_custom_ops_library(native.path())
    addresses = native.library().last_registration()
    return addresses[0], addresses[1]


@functools.cache
def _table() -> Any:
    base = ctypes.cast(_register(ort.SessionOptions())[1], POINTER(c_void_p))
    if (version := ctypes.CFUNCTYPE(ctypes.c_char_p)(base[1])().decode()) != ort.__version__:
        raise LookupError(f"it is of the version {version}, and the module of {ort.__version__}")
    return ctypes.CFUNCTYPE(POINTER(c_void_p), ctypes.c_uint32)(base[0])(_VERSION)


@functools.cache
def _function(name: str, arguments: int, is_void: bool = False) -> Any:
    # Every argument is an integer or a pointer, and fits a register.
    signature = ctypes.CFUNCTYPE(None if is_void else c_void_p, *[c_void_p] * arguments)
    return signature(address_of(name))
