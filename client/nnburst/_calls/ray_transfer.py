"""Lets a Model or a proxy that Ray carries to another node find its content there."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nnburst_shared.contract.errors import GeneralFailureError, MissedDeadlineError
from nnburst_shared.system.finalizers import Finalizer

_posted: dict[tuple[bytes, str, str], tuple[bytes, object]] = {}
"""Keeps each reference, since a copy of its Model may need it at any later time."""
_folders: dict[bytes, "tempfile.TemporaryDirectory[str]"] = {}


class Origin(NamedTuple):
    node: str
    reference: bytes
    """A pickled reference to the model's files in the object store, or b""."""
    must_stay: bool = False
    """Whether it is an object that has something to lose."""


def current_node() -> str | None:
    """Returns None unless this process is part of a Ray cluster. It never imports Ray."""
    ray = sys.modules.get("ray")
    if not ray or not getattr(ray, "is_initialized", bool)():
        return None
    node: str = ray.get_runtime_context().get_node_id()
    return node


def is_in_worker() -> bool:
    ray = sys.modules["ray"]
    return bool(current_node() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


class ModelFiles:
    """A model's files. If Ray is imported they are held open, so a deleted one can be sent."""

    def __init__(self, paths: Sequence[str] = ()) -> None:
        self._readable = {os.path.relpath(path, os.path.dirname(paths[0])): path for path in paths}
        for name, path in self._readable.items() if "ray" in sys.modules else ():
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY)
                Finalizer(self, os.close, descriptor, in_children=True)
                self._readable[name] = f"/proc/self/fd/{descriptor}"

    def read(self) -> dict[str, bytes]:
        """Returns nothing if a file is unreadable. A node that has the model can still run it."""
        try:
            return {name: Path(path).read_bytes() for name, path in self._readable.items()}
        except OSError:
            return {}


def origin_of(digest: bytes, files: ModelFiles) -> Origin | None:
    if not (node := current_node()):
        return None
    ray: Any = sys.modules["ray"]
    key = digest, node, ray.get_runtime_context().get_job_id()
    if key not in _posted and (content := files.read()):
        reference = ray.put(content)
        _posted[key] = ray.cloudpickle.dumps(reference), reference
    return Origin(node, _posted[key][0] if key in _posted else b"")


def fetch(origin: Origin, timeout: float) -> str | bytes:
    """The model's bytes or, if it has external weights, its path in a folder of this process."""
    ray: Any = sys.modules["ray"]
    try:
        files: dict[str, bytes] = ray.get(ray.cloudpickle.loads(origin.reference), timeout=timeout)
    except ray.exceptions.RayError as error:
        kind = MissedDeadlineError if isinstance(error, TimeoutError) else GeneralFailureError
        raise kind(f"Ray could not bring the model to this node: {error}") from None
    if len(files) == 1:
        return next(iter(files.values()))
    if not (folder := _folders.get(origin.reference)):
        folder = _folders[origin.reference] = tempfile.TemporaryDirectory(prefix="nnburst-")
    for name, content in files.items():
        if not (path := Path(folder.name, name)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return os.path.join(folder.name, next(iter(files)))
