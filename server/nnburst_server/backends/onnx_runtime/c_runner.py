"""Runs a model through the C API, on arrays of any shapes. The engine's results are not copied."""

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np

from nnburst_shared.contract.errors import past_limit
from nnburst_shared.contract.limits import RANK
from nnburst_shared.contract.types import Array, ExecutionConfig, Interface

from ... import native
from ..runner import Runner, RunnerOutputs
from . import c_api
from .c_call import OnnxCall
from .session import run_error
from .sessions import Sessions

_RESULT_WORDS = 3 + RANK


class _Result:
    """Shows an OrtValue to NumPy, and frees it after the last view."""

    __slots__ = "__array_interface__", "_release", "_session", "_value"

    def __init__(self, value: int, session: object, description: dict[str, Any]) -> None:
        self._value, self._release, self.__array_interface__ = value, _releaser(), description
        self._session = session  # A constant output lies in the session's memory.

    def __del__(self) -> None:
        self._release(self._value)


class COnnxRunner(Runner):
    def __init__(
        self,
        sessions: Sessions,
        interface: Interface,
        inputs: Sequence[str],
        outputs: RunnerOutputs,
        config: ExecutionConfig,
    ) -> None:
        dtypes = {spec.name: spec.dtype for spec in (*interface.inputs, *interface.outputs)}
        self._sessions = sessions
        self._asked = outputs.read + outputs.kept
        self._dtypes = {name: dtypes[name] for name in self._asked}
        tensors = [*((name, dtypes[name]) for name in inputs), *self._dtypes.items()]
        self._call = OnnxCall(sessions, tensors, config)
        self._results = (c_int64 * (_RESULT_WORDS * len(self._dtypes)))()
        self._counts = len(inputs), len(self._dtypes)

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        arrays, addresses = [np.asarray(array, order="C") for array in feeds.values()], set()
        words: list[int] = []
        for array in arrays:
            addresses.add(address := array.ctypes.data)
            words += address, array.nbytes, array.ndim, *array.shape
        session, described = self._sessions.current, self._results
        packed = struct.pack(f"{len(words)}q", *words)
        call = ctypes.addressof(self._call)
        try:
            c_api.check(_run()(call, session.address, *self._counts, packed, described))
        except c_api.EngineError as error:
            raise run_error(error, feeds) from None
        results, ranks = {}, described[2::_RESULT_WORDS]
        for number, (name, dtype) in enumerate(self._dtypes.items()):
            value, data, rank = described[(at := number * _RESULT_WORDS) : at + 3]
            shape = tuple(described[at + 3 : at + 3 + min(rank, RANK)])
            # An empty tensor may have no address, and NumPy wants one.
            found = {"data": (data or call, False), "shape": shape, "typestr": dtype.str}
            array = np.asarray(_Result(value, session, found))
            results[name] = array.copy() if data in addresses else array
        if max(ranks) > RANK:
            raise past_limit("axes of an output", max(ranks), RANK)
        return [results[name] for name in self._asked]

    def cancel(self) -> None:
        self._call.cancel()


@functools.cache
def _run() -> Any:
    return ctypes.CFUNCTYPE(*[c_void_p] * 7)(native.address_of("run_onnx_on_arrays"))


@functools.cache
def _releaser() -> Callable[[int], None]:
    """It keeps the GIL, since getting that back would cost more than the call."""
    return ctypes.PYFUNCTYPE(None, c_void_p)(c_api.address_of("ReleaseValue"))
