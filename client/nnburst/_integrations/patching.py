"""`patch_onnxruntime`."""

import inspect
from functools import partial
from typing import Any, Self

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.system.address import chosen_path

from .._api.model import load
from .driver_session import DriverSession
from .io_binding import allow_driver_sessions
from .ort_values import engine_module

_patches: list["Patch"] = []
_native_sessions: list[type] = []


def patch_onnxruntime(**keywords: Any) -> "Patch":
    """Has every session that onnxruntime makes from now on run in the driver.

    It takes `load`'s keywords, which come before what a library asks for.
    """
    try:
        inspect.signature(load).bind(b"", **keywords)
    except TypeError as error:
        raise InvalidArgumentError(f"patch_onnxruntime takes load's keywords: {error}") from None
    if keywords.get("address"):  # A relative one must not follow the working directory.
        keywords["address"] = chosen_path(keywords["address"])
    return Patch({name: value for name, value in keywords.items() if value is not None})


class Patch:
    """Calling it undoes it, as `undo` and the end of a `with` block do. Its sessions go on."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.new_session = partial(DriverSession, keywords=keywords)
        allow_driver_sessions()
        if not _patches:
            _native_sessions[:] = [engine_module().InferenceSession]
        _patches.append(self)
        _install()

    def undo(self) -> None:
        if self in _patches:
            _patches.remove(self)
            _install()

    __call__ = undo

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _install() -> None:
    engine_module().InferenceSession = _patches[-1].new_session if _patches else _native_sessions[0]
