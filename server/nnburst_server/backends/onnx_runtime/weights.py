"""Gives the engine its own copy of a model's external weights.

Left to itself the engine maps their files, and its answers change when they do. These options reach
only the main graph's weights. `unmapping` takes care of the rest.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnburst_shared.system.raw_tensors import dtype_of_onnx_type, read_at, stored_bytes

from ... import onnx_outline
from ...onnx_outline import ExternalTensor
from .. import ModelFile

_FILES = "add_external_initializers_from_files_in_memory"
_FOLDER = "session.model_external_initializers_file_folder_path"
_KEEPS_FILES = "session.use_external_initializer_file_buffers_directly"
_COPIED, _LENT = "add_external_initializers", "add_initializer"
# The engine copies each tensor of a file in memory into a protobuf message, which holds no more.
_LARGEST_EMBEDDED_BYTES = (2 << 30) - 1


def with_external_weights(file: ModelFile, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with those that bring the weights. The user's own come first."""
    if _FOLDER in options and file.external_files:  # The driver may have copied them elsewhere.
        options = {**options, _FOLDER: file.folder}
    if file.may_map_weights and _FILES not in options:
        return dict(options)
    names = [name for name in file.external_files if name not in options.get(_FILES, ())]
    sizes = {name: os.path.getsize(os.path.join(file.folder, name)) for name in names}
    may_be_huge = max(sizes.values(), default=0) > _LARGEST_EMBEDDED_BYTES
    outlined = onnx_outline.read(file.path).external_tensors if may_be_huge else []
    added: dict[str, dict[str, Any]] = {_FILES: {}, _COPIED: {}, _LENT: {}}
    if any(map(_is_huge, outlined)):
        for tensor in outlined:
            is_given = any(tensor.name in options.get(kind, ()) for kind in (_COPIED, _LENT))
            if tensor.is_initialiser and tensor.file in sizes and not is_given:
                added[_LENT if _is_huge(tensor) else _COPIED][tensor.name] = _read(file, tensor)
    else:
        added[_FILES] = {
            name: np.memmap(os.path.join(file.folder, name), np.uint8, "r")
            for name, size in sizes.items()
            if size
        }
    if added[_FILES]:  # The engine must copy from these mappings. The last entry counts.
        options = {**{k: v for k, v in options.items() if k != _KEEPS_FILES}, _KEEPS_FILES: False}
    return {**options, **{k: {**v, **options.get(k, {})} for k, v in added.items() if v}}


def _is_huge(tensor: ExternalTensor) -> bool:
    size = stored_bytes(dtype_of_onnx_type(tensor.element_type), tensor.shape)
    return size > _LARGEST_EMBEDDED_BYTES


def _read(file: ModelFile, tensor: ExternalTensor) -> Any:
    dtype = dtype_of_onnx_type(tensor.element_type)
    size, path = stored_bytes(dtype, tensor.shape), os.path.join(file.folder, tensor.file)
    raw = np.fromfile(path, np.uint8, size, offset=int(tensor.offset or 0))
    if raw.size < size:
        raise ValueError(f"{tensor.file!r} ends in the middle of {tensor.name!r}")
    is_packed = size < dtype.itemsize * np.prod(tensor.shape)
    if is_packed:
        return read_at(raw.ctypes.data, dtype, tensor.shape)
    return raw.view(dtype).reshape(tensor.shape)
