"""Facts about an ONNX file that ONNX Runtime does not tell, read without the onnx package."""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

from . import onnx_outline_pb2 as pb
from .skimming import skim

EXTERNAL_DATA_MARK = b"location"
"""The key under which a tensor names its file. A model without these bytes has no such tensor."""
_RANDOM_OPERATORS = b"Random", b"Bernoulli", b"Multinomial"


def external_files(file: BinaryIO) -> tuple[str, ...]:
    """The files that hold the model's weights, relative to its folder."""
    return tuple(sorted({tensor.file for tensor in _external_tensors(_parse(file))}))


class ExternalTensor(NamedTuple):
    name: str
    element_type: int
    shape: tuple[int, ...]
    file: str
    offset: str
    """As the model has it: a decimal number, or ""."""
    is_initialiser: bool
    """Of the main graph."""


class Outline(NamedTuple):
    nodes: int
    values_with_rank: set[str]
    """The inputs and outputs that declare a rank. To ONNX Runtime the rest look like scalars."""
    element_types: set[int]
    """Of the inputs and outputs. 0 stands for a value that is no tensor."""
    external_tensors: list[ExternalTensor]
    is_random: bool
    is_seeded: bool
    """Whether a random operator has a seed, so that a new session repeats its numbers."""


def read(path: str) -> Outline:
    with open(path, "rb") as file:
        model = _parse(file)
    values = *model.graph.inputs, *model.graph.outputs
    random = [node for node in _all_nodes(model) if _is_random(node)]
    return Outline(
        len(model.graph.nodes),
        {value.name for value in values if value.type.tensor.HasField("shape")},
        {value.type.tensor.element_type for value in values},
        list(_external_tensors(model)),
        bool(random),
        any(attribute.name == b"seed" for node in random for attribute in node.attributes),
    )


def _is_random(node: pb.Node) -> bool:
    if node.operator == b"Dropout":  # Without its input `training_mode`, it drops nothing.
        return any(node.inputs[2:])
    return node.operator.startswith(_RANDOM_OPERATORS)


def _parse(file: BinaryIO) -> pb.Model:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    try:
        skim(file, size, model := pb.Model())
    except DecodeError:
        return pb.Model()  # Another format, or damaged: the backend will say.
    return model


def _external_tensors(model: pb.Model) -> Iterator[ExternalTensor]:
    others = list(_sparse_parts(model.graph))
    for node in _all_nodes(model):
        for attribute in node.attributes:
            sparse = attribute.sparse_tensor
            others += (attribute.tensor, *attribute.tensors, sparse.values, sparse.indices)
        for graph in _subgraphs(node):
            others += (*graph.initializers, *_sparse_parts(graph))
    for tensors, is_initialiser in (model.graph.initializers, True), (others, False):
        for tensor in tensors:
            entries = {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}
            if tensor.is_external and EXTERNAL_DATA_MARK in entries:
                described = os.fsdecode(tensor.name), tensor.element_type, tuple(tensor.extents)
                place = entries[EXTERNAL_DATA_MARK], entries.get(b"offset", "")
                yield ExternalTensor(*described, *place, is_initialiser)


def _sparse_parts(graph: pb.Graph) -> Iterator[pb.Tensor]:
    for sparse in graph.sparse_initializers:
        yield from (sparse.values, sparse.indices)


def _subgraphs(node: pb.Node) -> Iterator[pb.Graph]:
    for attribute in node.attributes:
        yield from (attribute.graph, *attribute.graphs)


def _all_nodes(model: pb.Model) -> Iterator[pb.Node]:
    left = [*model.graph.nodes, *(node for function in model.functions for node in function.nodes)]
    while left:
        yield (node := left.pop())
        left += (inner for graph in _subgraphs(node) for inner in graph.nodes)
