"""Pickles that mean the same in another environment, or else are refused there by name.

Stored recipes and states name the public functions of this module, so those must stay.
"""

import functools
import io
import re
import sys
from collections.abc import Callable
from importlib import import_module
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from ..contract.elements import IS_NUMPY_1
from ..contract.errors import InvalidArgumentError
from ..contract.types import Array
from .environments import LENT_CLOUDPICKLE, is_lent
from .surroundings import PYTHON
from .tensors import find_torch

cloudpickle: Any = import_module(LENT_CLOUDPICKLE if is_lent() else "cloudpickle")

_NUMPY_CORE = "numpy.core" if IS_NUMPY_1 else "numpy._core"
_MODULES_HERE = {
    "cloudpickle.": f"{cloudpickle.__name__}.",
    f"{LENT_CLOUDPICKLE}.": f"{cloudpickle.__name__}.",
    "numpy.core.": f"{_NUMPY_CORE}.",
    "numpy._core.": f"{_NUMPY_CORE}.",
    "pathlib._local": "pathlib",  # Only Python 3.13 has its classes there.
    "torch.return_types": "torch.return_types",
}
"""How the name of a module starts in some environment, and how it does in this one."""
_MOVING = tuple(_MODULES_HERE)
_OLDER_NAMES = {
    id(np.bool_): ("numpy", "bool_"),
    id(np.recarray): ("numpy", "recarray"),
    id(re.error): ("re", "error"),
}
_NAMED = type, FunctionType, BuiltinFunctionType


class _OnlyInThisPython(NamedTuple):
    """Stands for what makes some code. It is unpickled first, and so before any bytecode."""

    name: str
    make: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.make(*arguments)


class PortablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return reduce_portably(value) or self.reduce_code(value)

    def reduce_code(self, value: Any) -> Any:
        """What cloudpickle makes of it. NotImplemented for all that goes by its name."""
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or value.__module__ == "builtins":
            return reduced
        name = f"the {'class' if isinstance(value, type) else 'function'} {value.__qualname__}"
        return _OnlyInThisPython(name, reduced[0]), *reduced[1:]


def dumps(value: object) -> bytes:
    PortablePickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def reduce_portably(value: Any) -> tuple[Any, ...] | None:
    """None for a value whose usual pickle is portable."""
    kind = type(value)
    if issubclass(kind, _NAMED):
        module: Any = getattr(value, "__module__", None)
        is_moving = type(module) is str and module.startswith(_MOVING)
        if is_moving or (module == "torch" and value.__name__ == "Size"):
            names = value.__qualname__, value.__name__  # NumPy's errors give their base's name.
            found = [name for name in names if getattr(sys.modules.get(module), name, 0) is value]
            return (find_member, (module, found[0])) if found else None
        return (find_member, older) if (older := _OLDER_NAMES.get(id(value))) else None
    reduce = _REDUCERS.get(kind)
    return reduce(value) if reduce else None


@functools.cache
def find_member(module: str, name: str) -> Any:
    if module.startswith("torch") and not find_torch():
        return lambda items, *_: tuple(items)  # Such as a shape, or the result of `topk`.
    start = next((start for start in _MOVING if module.startswith(start)), "")
    return getattr(import_module(_MODULES_HERE.get(start, "") + module.removeprefix(start)), name)


def check_python(version: str, name: str, make: Callable[..., Any]) -> Callable[..., Any]:
    if version != PYTHON:
        raise InvalidArgumentError(
            f"{name} is sent by value, and code of Python {version} cannot run in {PYTHON}; put "
            "it in a module that both import, and give a factory as 'module:name'"
        )
    return make


def make_strings(strings: Array, options: dict[str, Any]) -> Array:
    """NumPy 1 has no StringDType, so there they stay objects."""
    kind = getattr(np.dtypes, "StringDType", None)
    return strings.astype(kind(**options)) if kind else strings


def _reduce_array(array: Array) -> Any:
    dtype: Any = array.dtype
    if dtype.kind == "T":
        options = {
            name: getattr(dtype, name) for name in ("coerce", "na_object") if hasattr(dtype, name)
        }
        return make_strings, (array.astype(object), options)
    return None if array.flags.forc else array.__reduce__()  # NumPy 1 knows no other order.


def _reduce_record_type(dtype: Any) -> tuple[Any, ...] | None:
    """NumPy 1 and 2 each misread the flag with which the other pickles an aligned one."""
    if not dtype.isalignedstruct:
        return None
    if dtype.subdtype:
        return np.dtype, (dtype.subdtype,)
    fields = [(*dtype.fields[name], None) for name in dtype.names]
    formats, offsets, titles = ([field[at] for field in fields] for at in range(3))
    layout = {"names": dtype.names, "formats": formats, "offsets": offsets, "titles": titles}
    layout |= {"itemsize": dtype.itemsize, "aligned": True}
    metadata = [dict(dtype.metadata)] if dtype.metadata else []
    return np.dtype, (
        (np.record, layout) if dtype.type is np.record else layout,
        True,
        False,
        *metadata,
    )


def _reduce_time_type(dtype: Any) -> tuple[Any, ...] | None:
    """NumPy 1 would take NumPy 2's None for the metadata itself."""
    return None if dtype.metadata else (np.dtype, (dtype.str,))


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    make, arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return _OnlyInThisPython(f"the code of {code.co_qualname}", make), arguments


def _reduce_ufunc(ufunc: np.ufunc) -> tuple[Any, ...] | None:
    is_numpys = vars(np).get(ufunc.__name__) is ufunc
    return (find_member, ("numpy", ufunc.__name__)) if is_numpys else None


_REDUCERS: dict[type, Callable[[Any], tuple[Any, ...] | None]] = {
    _OnlyInThisPython: lambda guard: (check_python, (PYTHON, *guard)),
    CodeType: _reduce_code,
    np.dtypes.DateTime64DType: _reduce_time_type,
    np.dtypes.TimeDelta64DType: _reduce_time_type,
    np.dtypes.VoidDType: _reduce_record_type,
    np.ndarray: _reduce_array,
    np.ufunc: _reduce_ufunc,
}
