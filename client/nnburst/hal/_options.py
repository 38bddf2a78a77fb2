"""An engine's options, in a form that means the same in the driver."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from nnburst_shared.contract.errors import DeviceUnavailableError, InvalidArgumentError
from nnburst_shared.contract.options import EncodedOptions, encode_options
from nnburst_shared.contract.types import PadValue
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.paths import portable_path

from ._memory import Memory

# How ONNX Runtime and its providers name the options that are paths.
_PATH_ENDINGS = "filepath", "file_path", "file_prefix", "folder_path", "cache_path", "cache_dir"
_LIBRARY_OPTIONS = "register_custom_ops_library", "experimental_delegates"


def check_options(options: Mapping[str, object], features: Collection[str]) -> EncodedOptions:
    encoded = encode_options(_portable(dict(options)))
    if encoded.tensors and "option_data" not in features:
        raise DeviceUnavailableError("the driver is too old for tensors in options; restart it")
    return encoded


def encode_sequence_options(
    state: Mapping[str, str] | None, pad: Mapping[str, PadValue] | None, features: Collection[str]
) -> pb.EngineOptions:
    if (state or pad) and "sequences" not in features:
        raise DeviceUnavailableError("the driver is too old for `state` and `pad`; restart it")
    try:
        values = {name: _pad_value(value) for name, value in (pad or {}).items()}
        return pb.EngineOptions(state=dict((state or {}).items()), pad=values)
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            "`state` is a dict from outputs' names to inputs' names, and `pad` from inputs' names "
            f"to numbers or strings: {error}"
        ) from None


def _pad_value(value: object) -> pb.PadValue:
    match value.item() if isinstance(value, np.generic) else value:
        case int(number):
            return pb.PadValue(integer=int(number))
        case float(number):
            return pb.PadValue(real=number)
        case str(text):
            return pb.PadValue(text=text)
    raise TypeError(f"got {type(value).__name__}")


@contextmanager
def shared_data(options: EncodedOptions) -> Iterator[pb.Memory | None]:
    """The pool with the options' tensors, which lasts for the block."""
    if not options.tensors:
        yield None
        return
    with Memory(options.data_size) as memory:
        for offset, array in options.tensors.items():
            memory.array(array.shape, array.dtype, offset)[...] = array
        yield pb.Memory(name=memory.name, size=memory.size)


def _portable(options: Mapping[str, Any]) -> dict[str, Any]:
    portable = {}
    for name, value in options.items():
        is_path = isinstance(value, str | os.PathLike) and bool(value)
        if name in _LIBRARY_OPTIONS:
            value = list(map(_library, [value] if is_path else value))
        elif name == "provider_options":
            value = _portable(dict(value))
        elif name == "further_providers":
            value = [(provider, _portable(dict(given))) for provider, given in value]
        elif is_path and str(name).endswith(_PATH_ENDINGS):
            value = portable_path(value)
        portable[name] = value
    return portable


def _library(given: str | os.PathLike[str]) -> dict[str, object]:
    """With its stamp, so that a library that has been built again means another loaded model."""
    path = os.fspath(given)
    with suppress(OSError):
        found = os.stat(path)
        return {"path": portable_path(path), "stamp": (found.st_size, found.st_mtime_ns)}
    return {"path": portable_path(path) if os.sep in path else path}  # The loader searches for it.
