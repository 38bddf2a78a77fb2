"""A graph as a wire message, and as the file in which it reaches a worker."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from ..contract import wire
from ..contract.errors import InvalidArgumentError
from ..proto import hal_pb2 as pb
from .types import Location, Model, Operand, Operation, Subgraph

MARK = b"NNBGRAPH"
_HEADER = struct.Struct("<8sII")  # mark, version, length of the message
_VERSION = 1
_NOWHERE = Location()


class _PoolContent(NamedTuple):
    buf: memoryview


def encode(model: Model) -> pb.Graph:
    """Its pools have sizes, and no names."""
    try:
        graph = pb.Graph(
            operand_values=bytes(model.operand_values),
            pools=[pb.Memory(size=len(pool.buf)) for pool in model.pools],
            relax_computation_float32_to_float16=model.relaxed,
            extension_name_to_prefix=wire.encode_prefixes(model.extension_name_to_prefix),
        )
        _encode_subgraph(model.main, graph.main)
        for subgraph in model.referenced:
            _encode_subgraph(subgraph, graph.referenced.add())
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"a field of the graph has the wrong type: {error}") from None
    return graph


def pack(graph: pb.Graph, pools: Sequence[bytes | memoryview] = ()) -> bytes:
    """The file. The content of any pools that are left out must follow it."""
    message = graph.SerializeToString(deterministic=True)
    return b"".join((_HEADER.pack(MARK, _VERSION, len(message)), message, *pools))


def unpack(content: bytes) -> Model:
    try:
        _, version, length = _HEADER.unpack_from(content)
        if version != _VERSION:
            raise InvalidArgumentError(f"the graph has format {version}; this driver reads 1")
        end = _HEADER.size + length
        graph = pb.Graph.FromString(content[_HEADER.size : end])
    except (struct.error, DecodeError):
        raise InvalidArgumentError("the graph is damaged or cut off") from None
    pools = []
    for pool in graph.pools:
        start, end = end, end + max(0, pool.size)
        pools.append(_PoolContent(memoryview(content)[start:end]))
    if end != len(content):
        raise InvalidArgumentError(f"the graph should have {end} bytes, and has {len(content)}")
    return Model(
        _decode_subgraph(graph.main),
        list(map(_decode_subgraph, graph.referenced)),
        graph.operand_values,
        pools,
        graph.relax_computation_float32_to_float16,
        wire.decode_prefixes(graph.extension_name_to_prefix),
    )


def _encode_subgraph(subgraph: Subgraph, message: pb.Subgraph) -> None:
    for operand in subgraph.operands:
        location = operand.location != _NOWHERE and Location(*operand.location)._asdict()
        message.operands.add(**operand._asdict() | {"location": location or None})
    for operation in subgraph.operations:
        message.operations.add(**operation._asdict())
    message.input_indexes.extend(subgraph.input_indexes)
    message.output_indexes.extend(subgraph.output_indexes)


def _decode_subgraph(message: pb.Subgraph) -> Subgraph:
    return Subgraph(
        list(map(_decode_operand, message.operands)),
        [Operation(o.type, tuple(o.inputs), tuple(o.outputs)) for o in message.operations],
        tuple(message.input_indexes),
        tuple(message.output_indexes),
    )


def _decode_operand(message: pb.Operand) -> Operand:
    at = message.location
    return Operand(
        message.type,
        tuple(message.dimensions),
        message.scale,
        message.zero_point,
        message.lifetime,
        Location(at.pool_index, at.offset, at.length, at.padding),
        tuple(message.channel_scales),
        message.channel_dim,
        message.name,
    )
