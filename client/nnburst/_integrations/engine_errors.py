"""Errors that are nnburst's and onnxruntime's at once, so that code can catch either."""

import functools
import re
import sys
from typing import Any

from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.onnx_statuses import exception_name

_STATUS = re.compile(r"\[ONNXRuntimeError\] : (\d+) :")
_OF_THE_MODULE = re.compile("the model failed|cannot load .* as an ONNX model: RuntimeError")
_NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"


def as_engine_error(error: Error, name: str = "", ours: type[Error] | None = None) -> Error:
    """`name` is that of the engine's class. By default the message tells."""
    if _NATIVE_MODULE not in sys.modules or hasattr(error, "engine_class"):
        return error
    if not name and (found := _STATUS.search(str(error))):
        name = exception_name(int(found[1]))
    elif not name and isinstance(error, InvalidArgumentError):
        # Without a status, it is the engine's Python module that has refused an input or option.
        name = "RuntimeError" if _OF_THE_MODULE.match(str(error)) else "InvalidArgument"
    return _new_error(
        ours or type(error), name or "Fail", str(error), vars(error) | {"status": error.status}
    )


def _new_error(ours: Any, name: str, message: str, attributes: dict[str, Any]) -> Error:
    error = _both(ours, name)(message)
    vars(error).update(attributes)
    return error


@functools.cache
def _both(ours: type[Error], name: str) -> type[Error]:
    native = sys.modules.get(_NATIVE_MODULE)
    theirs = getattr(native, name, RuntimeError)

    def reduce(error: Error) -> tuple[Any, ...]:
        return _new_error, (ours, name, str(error), vars(error))

    members = {"__module__": theirs.__module__, "__reduce__": reduce, "engine_class": theirs}
    return type(name, (ours, theirs), members)
