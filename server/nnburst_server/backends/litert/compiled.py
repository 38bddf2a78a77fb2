"""A model in LiteRT's C API, for the worker's C loop.

That API runs a model on one thread, with the shapes in its file. All other calls go to an
interpreter. So does every call, unless the two have given the same bytes for the same inputs.

Four clients of a keyword spotter on two cores make 11,000 calls/s with this, and 8,200 without.
"""

import ctypes
import functools
import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, Structure, byref, c_char, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from importlib.util import find_spec
from typing import Any

import numpy as np

from nnburst_shared.contract.elements import ALIGNMENT, byte_size
from nnburst_shared.contract.errors import Error
from nnburst_shared.contract.types import Array, Interface, TensorSpec

from ...native import NativeCall
from .. import Load

_CPU = 1
_ABI_VERSION = b"1."
_INTEGER, _ACCELERATORS_OPTION, _LOG_OPTION, _ERROR_SEVERITY = 2, 24, 25, 3
_MOST_RANK = 8
_ELEMENT_TYPES = {"float32": 1, "uint8": 3, "bool": 6, "int16": 7, "int8": 9, "float16": 10}
_log = logging.getLogger(__name__)
Reference = Callable[[Mapping[str, Array], Sequence[str]], list[Array]]


class _Unusable(Exception):
    pass


class _TensorType(Structure):
    _fields_ = (
        ("element", c_int32),
        ("rank", c_uint32),
        ("extents", c_int32 * _MOST_RANK),
        ("strides", c_uint32 * _MOST_RANK),
    )


class _Instance(Structure):
    """`LiteRtInstance` in litert.c."""

    _fields_ = (
        ("is_taken", c_int64),
        ("model", c_void_p),
        ("buffers", POINTER(c_void_p)),
        ("memory", POINTER(c_void_p)),
        ("unused", c_char * 96),
    )


class _Model(Structure):
    """`LiteRtModel` in litert.c."""

    _fields_ = (
        ("run", c_void_p),
        ("instances", POINTER(_Instance)),
        ("usable", c_int64),
        ("inputs", c_int64),
        ("outputs", c_int64),
    )


def can_compile(interface: Interface) -> bool:
    specs = *interface.inputs, *interface.outputs
    return all(
        spec.dtype.name in _ELEMENT_TYPES and len(spec.shape or ()) <= _MOST_RANK for spec in specs
    )


class CompiledModels:
    """One for each call that runs at once. `interface` has the shapes that are in the file."""

    def __init__(self, content: bytes, interface: Interface, executors: int) -> None:
        self._content = content
        self._interface = interface
        self._most = executors
        self._count = 0
        self._model = _Model(
            instances=(_Instance * executors)(),
            inputs=len(interface.inputs),
            outputs=len(interface.outputs),
        )
        self._created: list[tuple[str, int]] = []
        self._arrays: list[Array] = []
        weakref.finalize(self._model, _destroy, self._created, self._arrays, content)

    def native_call(self, feeds: Mapping[str, Array]) -> NativeCall | None:
        if not self._most or any(feeds[s.name].shape != s.shape for s in self._interface.inputs):
            return None
        return NativeCall("run_litert", self._model, c_int64(0), self._interface)

    def follow_load(self, load: Load, reference: Reference) -> None:
        try:
            while load.threads == 1 and self._count < min(self._most, load.callers):
                self._add_instance(reference)
        except (_Unusable, AttributeError, OSError) as error:  # Another version of the library.
            _log.info("the model's calls stay in Python: %s", error)
            self._most = self._count
        self._model.usable = self._count if load.threads == 1 else 0

    def _add_instance(self, reference: Reference) -> None:
        inputs, outputs, *_ = self._interface
        environment, size = _environment(), len(self._content)
        model = self._create("Model", "ModelFromBuffer", environment, self._content, size)
        options = self._create("Options", "Options")
        _call("SetOptionsHardwareAccelerators", options, _CPU)
        compiled = self._create("CompiledModel", "CompiledModel", environment, model, options)
        specs = *inputs, *outputs
        arrays = list(map(self._new_array, specs))
        order = _positions(model, "Input", inputs, 0) + _positions(
            model, "Output", outputs, len(inputs)
        )
        buffers = (c_void_p * len(specs))(*(self._wrap(arrays[at]) for at in order))

        def run() -> None:
            after_inputs = byref(buffers, len(inputs) * ctypes.sizeof(c_void_p))
            _call("RunCompiledModel", compiled, 0, len(inputs), buffers, len(outputs), after_inputs)

        if not self._count:
            _compare(self._interface, arrays, run, reference)
        self._model.run = ctypes.cast(_library().LiteRtRunCompiledModel, c_void_p)
        memory = (c_void_p * len(specs))(*(array.ctypes.data for array in arrays))
        self._model.instances[self._count] = _Instance(0, compiled, buffers, memory)
        self._count += 1

    def _new_array(self, spec: TensorSpec) -> Array:
        size = byte_size(spec.dtype, spec.shape or ())
        block = np.zeros(size + 2 * ALIGNMENT, np.uint8)  # XNNPACK reads a little past the end.
        self._arrays.append(block)
        start = -block.ctypes.data % ALIGNMENT
        return block[start : start + size].view(spec.dtype).reshape(spec.shape or ())

    def _wrap(self, array: Array) -> int:
        extents = (c_int32 * _MOST_RANK)(*array.shape)
        kind = _TensorType(_ELEMENT_TYPES[array.dtype.name], array.ndim, extents)
        memory = array.ctypes.data, array.nbytes + ALIGNMENT
        return self._create(
            "TensorBuffer", "TensorBufferFromHostMemory", byref(kind), *memory, None
        )

    def _create(self, kind: str, function: str, *arguments: Any) -> int:
        self._created.append((kind, address := _get(f"Create{function}", *arguments)))
        return address


def _compare(
    interface: Interface, arrays: list[Array], run: Callable[[], None], reference: Reference
) -> None:
    random, count = np.random.default_rng(0), len(interface.inputs)
    feeds = {spec.name: array for spec, array in zip(interface.inputs, arrays, strict=False)}
    for scale in 1, 30:
        for array in feeds.values():
            values = random.normal(0, scale, array.shape)
            array[...] = (
                values if array.dtype.kind == "f" else values.astype(np.int64).astype(array.dtype)
            )
        try:
            expected = reference(feeds, [spec.name for spec in interface.outputs])
        except Error as error:
            raise _Unusable(error) from None
        run()
        for ours, theirs in zip(arrays[count:], expected, strict=True):
            if ours.shape != theirs.shape or ours.tobytes() != theirs.tobytes():
                raise _Unusable("the C API's answer is not the interpreter's")


def _positions(model: int, role: str, specs: Sequence[TensorSpec], first: int) -> list[int]:
    """Where each tensor of the signature is among `specs`, counting from `first`."""
    signature = _get("GetModelSignature", model, 0)
    names = [
        ctypes.string_at(_get(f"GetSignature{role}Name", signature, index)).decode(errors="replace")
        for index in range(_get(f"GetNumSignature{role}s", signature))
    ]
    positions = {spec.name: at for at, spec in enumerate(specs, first)}
    if sorted(names) != sorted(positions) or _get("GetNumModelSignatures", model) != 1:
        raise _Unusable("the C API has other names for the tensors")
    return [positions[name] for name in names]


def _destroy(created: list[tuple[str, int]], *memory: object) -> None:
    for kind, address in reversed(created):
        getattr(_library(), f"LiteRtDestroy{kind}")(c_void_p(address))


def _call(name: str, *arguments: Any) -> None:
    widened = (c_size_t(value) if isinstance(value, int) else value for value in arguments)
    if status := getattr(_library(), f"LiteRt{name}")(*widened):
        raise _Unusable(f"LiteRt{name} gave the status {status}")


def _get(name: str, *arguments: Any) -> int:
    _call(name, *arguments, byref(result := c_void_p()))
    return result.value or 0


@functools.cache
def _environment() -> int:
    if not (version := ctypes.string_at(_get("GetRuntimeAbiVersion"))).startswith(_ABI_VERSION):
        raise _Unusable(f"the C API has the version {version.decode()}")
    # Each option is its tag, its type and its value.
    options = _LOG_OPTION, _INTEGER, _ERROR_SEVERITY, _ACCELERATORS_OPTION, _INTEGER, _CPU
    return _get("CreateEnvironment", 2, (c_int64 * len(options))(*options))


@functools.cache
def _library() -> ctypes.CDLL:
    package = find_spec("ai_edge_litert")
    assert package and package.origin
    return ctypes.CDLL(os.path.join(os.path.dirname(package.origin), "libLiteRt.so"))
