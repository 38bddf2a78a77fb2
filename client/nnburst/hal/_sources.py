"""The ways to name a model."""

import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from nnburst_shared.contract import limits, wire
from nnburst_shared.contract.errors import InvalidArgumentError, past_limit
from nnburst_shared.graph import wire as graph_wire
from nnburst_shared.graph.types import Model
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.paths import is_standard, portable_model, search_path

from ._memory import Memory

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Model


class PythonObject(NamedTuple):
    """What `nnburst.share` prepares. hal.proto describes the fields."""

    identity: bytes
    label: str
    terms: dict[str, str]
    replicas: int
    content: bytes
    code: dict[str, bytes]
    environment: Mapping[bytes, bytes] | None = None
    """The default is this process's, when it prepares."""


class ServedName(str):
    """The content that a served or published name has now."""


class FollowedName(NamedTuple):
    """A name's present version, with its options wherever `prepare_model` is given none.

    The prepared model gets the weights of each update. At a publish it dies, to be prepared again.
    """

    name: str
    on_its_device: bool = True
    """Whether it runs on the name's device, and not on the one that prepares it."""
    replica: int | None = None
    """For the name of a Python object."""


AnySource = ModelSource | PythonObject | FollowedName


def resolve_source(model: ModelSource) -> str | bytes:
    """Returns a path, served name or bytes that mean the same in any process and directory."""
    if isinstance(model, Model):
        return graph_wire.pack(graph_wire.encode(model), [pool.buf for pool in model.pools])
    if isinstance(model, bytes | bytearray | memoryview):
        if not len(model):
            raise InvalidArgumentError("the model given as bytes is empty")
        return bytes(model)
    if isinstance(model, ServedName):
        return model
    if isinstance(model, str) and os.sep not in model and not os.path.isfile(model):
        return ServedName(model)
    if isinstance(model, str | os.PathLike):
        return portable_model(model)
    raise InvalidArgumentError(
        f"a model is a path, bytes, a hal.Model or a served name, not {type(model).__name__}"
    )


@contextmanager
def described(model: AnySource) -> Iterator[pb.Model]:
    """Yields the model as a message. The shared memory that it names lasts for the block."""
    if isinstance(model, PythonObject):
        with _in_shared_memory(model.content) as content:
            variables = os.environb if model.environment is None else model.environment
            # A file of the user's must not take the place of a module that the worker needs.
            path = sorted(search_path(), key=is_standard, reverse=True)
            fields: dict[str, Any] = model._asdict() | {
                "content": content,
                "environment": map(b"=".join, variables.items()),
                "interpreter": os.fsencode(_interpreter()),
                "search_path": map(os.fsencode, path),
            }
            yield pb.Model(python_object=pb.PythonObject(**fields))
    elif isinstance(model, FollowedName):
        name, on_its_device, replica = model
        followed = pb.FollowedName(
            name=wire.encode_text(name), on_its_device=on_its_device, replica=replica
        )
        yield pb.Model(followed=followed)
    elif isinstance(model, Model) and (graph := _as_message(model)):
        yield pb.Model(graph=graph)
    elif isinstance(source := resolve_source(model), ServedName):
        yield pb.Model(file=pb.ModelFile(served_name=wire.encode_text(source)))
    elif isinstance(source, str):
        yield pb.Model(file=pb.ModelFile(path=os.fsencode(source), stamp=_stamp(source)))
    else:
        with _in_shared_memory(source) as content:
            yield pb.Model(file=pb.ModelFile(content=content))


def _interpreter() -> str:
    """A program that embeds Python, such as uWSGI, gives itself as `sys.executable`."""
    is_python = os.path.basename(sys.executable or "").startswith("python")
    return sys.executable if is_python else os.path.join(sys.exec_prefix, "bin", "python3")


@contextmanager
def _in_shared_memory(content: bytes) -> Iterator[pb.Memory]:
    if len(content) > limits.MODEL_FILE_BYTES:
        raise past_limit("bytes in a model", len(content), limits.MODEL_FILE_BYTES)
    with Memory(len(content)) as memory:
        memory.buf[:] = content
        yield pb.Memory(name=memory.name, size=memory.size)


def _stamp(path: str) -> pb.FileStamp | None:
    """None if this process cannot read the file. The driver may be able to, or will say why not."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    is_readable = stat.S_ISREG(found.st_mode) and os.access(path, os.R_OK)
    return pb.FileStamp(size=found.st_size, modified_ns=found.st_mtime_ns) if is_readable else None


def _as_message(model: Model) -> pb.Graph | None:
    """None for a graph that has to go as a file."""
    graph = graph_wire.encode(model)
    for message, pool in zip(graph.pools, model.pools, strict=True):
        if not isinstance(pool, Memory):
            return None
        message.name = pool.name
    return graph if graph.ByteSize() < limits.MESSAGE_BYTES // 2 else None
