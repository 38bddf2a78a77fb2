"""Makes the paths among an engine's options mean the same in another process."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .paths import portable_path

# How ONNX Runtime and its providers name the options that are paths.
_PATH_ENDINGS = "filepath", "file_path", "file_prefix", "folder_path", "cache_path", "cache_dir"
_LIBRARY_OPTIONS = "register_custom_ops_library", "experimental_delegates"


def portable_options(options: Mapping[str, Any], folder: str = "") -> dict[str, Any]:
    """Relative paths start at `folder`, or else at the working directory."""
    portable = {}
    for name, value in options.items():
        is_path = isinstance(value, str | os.PathLike) and bool(value)
        if name in _LIBRARY_OPTIONS:
            value = [_library(library, folder) for library in ([value] if is_path else value)]
        elif name == "provider_options":
            value = portable_options(dict(value), folder)
        elif name == "further_providers":
            value = [(provider, portable_options(dict(given), folder)) for provider, given in value]
        elif is_path and str(name).endswith(_PATH_ENDINGS):
            value = portable_path(os.path.join(folder, value))
        portable[name] = value
    return portable


def _library(given: str | os.PathLike[str], folder: str) -> dict[str, object]:
    """With its stamp, so that a library that has been built again means another loaded model."""
    path = os.path.join(folder, name := os.fspath(given))
    with suppress(OSError):
        found = os.stat(path)
        return {"path": portable_path(path), "stamp": (found.st_size, found.st_mtime_ns)}
    return {"path": portable_path(path) if os.sep in name else name}  # The loader searches for it.
