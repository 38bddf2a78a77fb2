"""A session of the C API, which describes itself as an InferenceSession does."""

import ctypes
import weakref
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import onnxruntime as ort

from . import arena, c_api
from .idle_pool import IdlePool

_TENSOR = 1
# ONNX's numbers for the types that NumPy has, and the engine's names for them.
PLAIN_TYPES = {
    1: "float",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "double",
    12: "uint32",
    13: "uint64",
}
METADATA_TEXTS = {
    "description": "Description",
    "domain": "Domain",
    "graph_description": "GraphDescription",
    "graph_name": "GraphName",
    "producer_name": "ProducerName",
}


class Value(NamedTuple):
    name: str
    type: str
    """Empty unless it is a tensor of one of NumPy's number types."""
    shape: list[int | str | None]


class CSession:
    def __init__(self, path: str, settings: ort.SessionOptions, retained: object) -> None:
        self._retained = retained
        self.address = c_api.open_session(path, settings)
        self.pool = IdlePool(self.address, settings.intra_op_num_threads - 1)
        weakref.finalize(self, _release, self.address, self.pool)
        if settings.enable_cpu_mem_arena:
            arena.begin_small(self.address)

    @property
    def is_plain(self) -> bool:
        values = *self.get_inputs(), *self.get_overridable_initializers(), *self.get_outputs()
        return all(value.type for value in values)

    def get_inputs(self) -> list[Value]:
        return self._values("Input")

    def get_overridable_initializers(self) -> list[Value]:
        return self._values("OverridableInitializer")

    def get_outputs(self) -> list[Value]:
        return self._values("Output")

    def get_modelmeta(self) -> "_Metadata":
        return _Metadata(c_api.get("SessionGetModelMetadata", self.address))

    def _values(self, role: str) -> list[Value]:
        values = []
        for index in range(c_api.get(f"SessionGet{role}Count", self.address)):
            name = c_api.get(f"SessionGet{role}Name", self.address, index, c_api.allocator())
            info = c_api.get(f"SessionGet{role}TypeInfo", self.address, index)
            try:
                values.append(_describe(c_api.take_text(name).decode(), info))
            finally:
                c_api.release("TypeInfo", info)
        return values


class _Metadata:
    def __init__(self, address: int) -> None:
        self._address = address
        self.version = c_api.get("ModelMetadataGetVersion", address, kind=c_int64)
        weakref.finalize(self, c_api.release, "ModelMetadata", address)

    def __getattr__(self, name: str) -> str:
        return self._text(f"ModelMetadataGet{METADATA_TEXTS[name]}").decode()

    @property
    def custom_metadata_map(self) -> dict[str, str]:
        listed = ctypes.POINTER(c_void_p)()
        arguments = self._address, c_api.allocator(), byref(listed)
        count = c_api.get("ModelMetadataGetCustomMetadataMapKeys", *arguments, kind=c_int64)
        keys = [c_api.take_text(listed[index]) for index in range(count)]
        c_api.call("AllocatorFree", c_api.allocator(), listed)
        lookup = "ModelMetadataLookupCustomMetadataMap"
        return {key.decode(): self._text(lookup, key).decode() for key in keys}

    def _text(self, function: str, *arguments: Any) -> bytes:
        text = c_api.get(function, self._address, c_api.allocator(), *arguments)
        return c_api.take_text(text) if text else b""


def extents_of(tensor_info: int) -> list[int]:
    rank = c_api.get("GetDimensionsCount", tensor_info, kind=c_size_t)
    c_api.call("GetDimensions", tensor_info, extents := (c_int64 * rank)(), rank)
    return list(extents)


def _describe(name: str, type_info: int) -> Value:
    if c_api.get("GetOnnxTypeFromTypeInfo", type_info, kind=c_int) != _TENSOR:
        return Value(name, "", [])
    tensor = c_api.get("CastTypeInfoToTensorInfo", type_info)
    element = PLAIN_TYPES.get(c_api.get("GetTensorElementType", tensor, kind=c_int))
    extents = extents_of(tensor)
    c_api.call("GetSymbolicDimensions", tensor, names := (c_char_p * len(extents))(), len(extents))
    shape = [
        n if n >= 0 else (text or b"").decode() or None
        for n, text in zip(extents, names, strict=True)
    ]
    return Value(name, f"tensor({element})" if element else "", shape)


def _release(session: int, pool: IdlePool) -> None:
    if pool.resume_and_wait():  # Otherwise a leak is better than a crash.
        c_api.release("Session", session)
