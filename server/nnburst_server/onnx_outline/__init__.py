"""Facts about an ONNX file that ONNX Runtime does not tell, read without the onnx package."""

import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

from . import onnx_outline_pb2 as pb
from .skimming import skim

EXTERNAL_DATA_MARK = b"location"
"""The key under which a tensor names its file. A model without these bytes has no such tensor."""


def external_files(file: BinaryIO) -> tuple[str, ...]:
    """The files that hold the model's weights, relative to its folder."""
    model = _parse(file)
    tensors = [*_tensors_of_graph(model.graph)]
    for function in model.functions:
        tensors += _tensors_of_nodes(function.nodes)
    names = {
        os.fsdecode(entry.value)
        for tensor in tensors
        for entry in tensor.external_data
        if tensor.is_external and entry.key == EXTERNAL_DATA_MARK
    }
    return tuple(sorted(names))


class Outline(NamedTuple):
    nodes: int
    values_with_rank: set[str]
    """The inputs and outputs that declare a rank. To ONNX Runtime the rest look like scalars."""


def read(path: str) -> Outline:
    with open(path, "rb") as file:
        graph = _parse(file).graph
    values = *graph.inputs, *graph.outputs
    return Outline(len(graph.nodes), {v.name for v in values if v.type.tensor.HasField("shape")})


def _parse(file: BinaryIO) -> pb.Model:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    try:
        skim(file, size, model := pb.Model())
    except DecodeError:
        return pb.Model()  # Another format, or damaged: the backend will say.
    return model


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
