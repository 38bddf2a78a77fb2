"""Lets a Model that Ray carries to another node find its content there."""

import functools
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnburst_shared.errors import GeneralFailureError, MissedDeadlineError

_folders: dict[bytes, "tempfile.TemporaryDirectory[str]"] = {}


class Origin(NamedTuple):
    node: str
    parcel: bytes
    """A pickled reference to the model's files in the object store, or b""."""


def current_node() -> str | None:
    """None unless this process is part of a Ray cluster. Ray is never imported for the asking."""
    ray = sys.modules.get("ray")
    if not ray or not getattr(ray, "is_initialized", bool)():
        return None
    node: str = ray.get_runtime_context().get_node_id()
    return node


def is_in_worker() -> bool:
    ray = sys.modules["ray"]
    return bool(current_node() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def origin_of(digest: bytes, paths: tuple[str, ...]) -> Origin | None:
    if not (node := current_node()):
        return None
    job = sys.modules["ray"].get_runtime_context().get_job_id()
    return Origin(node, _post(digest, paths, node, job)[0] if paths else b"")


@functools.cache  # Keeps the reference, since a copy may need it at any later time.
def _post(digest: bytes, paths: Sequence[str], node: str, job: str) -> tuple[bytes, object]:
    ray: Any = sys.modules["ray"]
    folder = os.path.dirname(paths[0])
    try:
        files = {os.path.relpath(path, folder): Path(path).read_bytes() for path in paths}
    except OSError:
        return b"", None  # The nodes that have the model, or its file, can still run it.
    reference = ray.put(files)
    return ray.cloudpickle.dumps(reference), reference


def fetch(origin: Origin, timeout: float) -> str | bytes:
    """The model's bytes or, if it has external weights, its path in a folder of this process."""
    ray: Any = sys.modules["ray"]
    try:
        files: dict[str, bytes] = ray.get(ray.cloudpickle.loads(origin.parcel), timeout=timeout)
    except ray.exceptions.RayError as error:
        kind = MissedDeadlineError if isinstance(error, TimeoutError) else GeneralFailureError
        raise kind(f"Ray could not bring the model to this node: {error}") from None
    if len(files) == 1:
        return next(iter(files.values()))
    folder = _folders[origin.parcel] = _folders.get(origin.parcel) or tempfile.TemporaryDirectory(
        prefix="nnburst-"
    )
    for name, content in files.items():
        if not (path := Path(folder.name, name)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return os.path.join(folder.name, next(iter(files)))
