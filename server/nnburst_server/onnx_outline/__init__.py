"""Facts about an ONNX file that ONNX Runtime does not tell, read without the onnx package."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from . import onnx_outline_pb2 as pb

_LOCATION = b"location"


def external_files(content: bytes) -> list[str]:
    """The files that hold the model's weights, relative to its folder."""
    if _LOCATION not in content:  # Spares most models the parsing.
        return []
    model = _parse(content)
    tensors = [*_tensors_of_graph(model.graph)]
    for function in model.functions:
        tensors += _tensors_of_nodes(function.nodes)
    return sorted(
        {
            os.fsdecode(entry.value)
            for tensor in tensors
            for entry in tensor.external_data
            if tensor.is_external and entry.key == _LOCATION
        }
    )


class Outline(NamedTuple):
    nodes: int
    values_with_rank: set[str]
    """The inputs and outputs that declare a rank. To ONNX Runtime the rest look like scalars."""


def read(path: str) -> Outline:
    graph = _parse(Path(path).read_bytes()).graph
    values = *graph.inputs, *graph.outputs
    return Outline(len(graph.nodes), {v.name for v in values if v.type.tensor.HasField("shape")})


def _parse(content: bytes) -> pb.Model:
    try:
        return pb.Model.FromString(content)
    except DecodeError:
        return pb.Model()  # Another format, or damaged: the backend will say.


def _tensors_of_graph(graph: pb.Graph) -> Iterator[pb.Tensor]:
    yield from graph.initializers
    for sparse in graph.sparse_initializers:
        yield from (sparse.values, sparse.indices)
    yield from _tensors_of_nodes(graph.nodes)


def _tensors_of_nodes(nodes: Iterable[pb.Node]) -> Iterator[pb.Tensor]:
    for node in nodes:
        for attribute in node.attributes:
            sparse = attribute.sparse_tensor
            yield from (attribute.tensor, *attribute.tensors, sparse.values, sparse.indices)
            for graph in (attribute.graph, *attribute.graphs):
                yield from _tensors_of_graph(graph)
