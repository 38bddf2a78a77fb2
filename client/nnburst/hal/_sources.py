"""The ways to name a model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from nnburst_shared.contract import limits, wire
from nnburst_shared.contract.errors import InvalidArgumentError, past_limit
from nnburst_shared.graph import wire as graph_wire
from nnburst_shared.graph.types import Model
from nnburst_shared.proto import hal_pb2 as pb

from ._memory import Memory

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Model


class ServedName(str):
    """The name of a model that was given to `nnburst serve`."""


def resolve(model: ModelSource) -> str | bytes:
    """A form that means the same from any directory and at any later time."""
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
        # Left as it is: "link/../x" is not "x", and weights lie beside a link, not its target.
        path = os.fsdecode(model)
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    raise InvalidArgumentError(
        f"a model is a path, bytes, a hal.Model or a served name, not {type(model).__name__}"
    )


@contextmanager
def described(model: ModelSource) -> Iterator[pb.Model]:
    """As a message, whose shared memory lasts as long as the block."""
    if isinstance(model, Model) and (graph := _as_message(model)):
        yield pb.Model(graph=graph)
    elif isinstance(source := resolve(model), ServedName):
        yield pb.Model(file=pb.ModelFile(served_name=wire.encode_text(source)))
    elif isinstance(source, str):
        yield pb.Model(file=pb.ModelFile(path=os.fsencode(source)))
    elif len(source) > limits.MODEL_FILE_BYTES:
        raise past_limit("bytes in a model", len(source), limits.MODEL_FILE_BYTES)
    else:
        with Memory(len(source)) as memory:
            memory.buf[:] = source
            yield pb.Model(file=pb.ModelFile(content=pb.Memory(name=memory.name, size=memory.size)))


def _as_message(model: Model) -> pb.Graph | None:
    """None for a graph that has to go as a file."""
    graph = graph_wire.encode(model)
    for message, pool in zip(graph.pools, model.pools, strict=True):
        if not isinstance(pool, Memory):
            return None
        message.name = pool.name
    return graph if graph.ByteSize() < limits.MESSAGE_BYTES // 2 else None
