"""Finds the weights in an ONNX file, and plans a copy of it in which some are replaced.

The engine then loads that copy as it would any file, so what it folds or packs is new too.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

from . import onnx_outline_pb2 as pb
from .skimming import LENGTH_DELIMITED, read_length, read_varint, skim

# ONNX's field numbers.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALISER = 1, 5
_NODE_OUTPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE = 2, 4, 5
_ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPHS = 5, (6, 11)
_TENSOR_RAW_DATA = 9
_MOST_DEPTH = 32


class Field(NamedTuple):
    """A field that has a length, by its positions in the file."""

    number: int
    length_at: int
    start: int
    end: int
    parent: "Field | None"


class StoredTensor(NamedTuple):
    name: str
    """By which the graph's nodes know it."""
    outline: pb.Tensor
    field: Field

    @property
    def is_of_main_graph(self) -> bool:
        return bool(self.field.parent and not self.field.parent.parent)


class Extract(NamedTuple):
    file: BinaryIO
    offset: int
    size: int


Piece = bytes | Extract


def is_onnx(file: BinaryIO) -> bool:
    try:
        return bool(_main_graphs(file))
    except DecodeError:
        return False


def initialisers(file: BinaryIO) -> Iterator[StoredTensor]:
    """Those of the main graph."""
    for graph in _main_graphs(file):
        yield from _initialisers(file, graph)


def inner_tensors(file: BinaryIO) -> Iterator[StoredTensor]:
    """The values of Constant nodes, and the initialisers of subgraphs. They are slower to find."""
    for graph in _main_graphs(file):
        yield from _inner_tensors(file, graph, 0)


def inline_tensor(tensor: StoredTensor, data: Extract) -> list[Piece]:
    tag = _varint(_TENSOR_RAW_DATA << 3 | LENGTH_DELIMITED)
    return [_without_data(tensor).SerializeToString() + tag + _varint(data.size), data]


def external_tensor(tensor: StoredTensor, location: str) -> list[Piece]:
    message = _without_data(tensor)
    message.is_external = True
    message.external_data.add(key=b"location", value=os.fsencode(location))
    return [message.SerializeToString()]


def splice(file: BinaryIO, contents: Mapping[Field, list[Piece]]) -> list[Piece]:
    """The pieces of a file in which these fields have other contents."""
    edits: list[tuple[int, int, list[Piece]]] = []
    growth: Counter[Field] = Counter()
    for field, pieces in contents.items():
        edits.append((field.start, field.end, pieces))
        size = sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in pieces)
        growth[field] = size - (field.end - field.start)
    # Each length that encloses a change is written anew, and may itself take another size.
    affected = {outer for field in contents for outer in _lineage(field)}
    for field in sorted(affected, key=lambda field: field.start, reverse=True):
        length = _varint(field.end - field.start + growth[field])
        edits.append((field.length_at, field.start, [length]))
        if field.parent:
            growth[field.parent] += growth[field] + len(length) - (field.start - field.length_at)
    spliced: list[Piece] = []
    position = 0
    for start, end, pieces in sorted(edits, key=lambda edit: edit[:2]):
        spliced += (Extract(file, position, start - position), *pieces)
        position = end
    return [*spliced, Extract(file, position, file.seek(0, os.SEEK_END) - position)]


def _main_graphs(file: BinaryIO) -> list[Field]:
    return [field for field in _fields(file, None) if field.number == _MODEL_GRAPH]


def _initialisers(file: BinaryIO, graph: Field) -> Iterator[StoredTensor]:
    for field in _fields(file, graph):
        if field.number == _GRAPH_INITIALISER:
            outline = _outline(file, field)
            yield StoredTensor(os.fsdecode(outline.name), outline, field)


def _inner_tensors(file: BinaryIO, graph: Field, depth: int) -> Iterator[StoredTensor]:
    if depth > _MOST_DEPTH:
        raise DecodeError("the graphs are nested too deeply")
    for node in (field for field in _fields(file, graph) if field.number == _GRAPH_NODE):
        parts = _fields(file, node)
        texts = {
            p.number: _read(file, p) for p in parts if p.number in (_NODE_OUTPUT, _NODE_OPERATOR)
        }
        attributes = (part for part in parts if part.number == _NODE_ATTRIBUTE)
        for value in (value for attribute in attributes for value in _fields(file, attribute)):
            if value.number in _ATTRIBUTE_GRAPHS:
                yield from _initialisers(file, value)
                yield from _inner_tensors(file, value, depth + 1)
            elif value.number == _ATTRIBUTE_TENSOR and texts.get(_NODE_OPERATOR) == "Constant":
                yield StoredTensor(texts.get(_NODE_OUTPUT, ""), _outline(file, value), value)


def _fields(file: BinaryIO, message: Field | None) -> list[Field]:
    position, end = (message.start, message.end) if message else (0, file.seek(0, os.SEEK_END))
    found = []
    while position < end:
        file.seek(position)
        number, wire_type = divmod(read_varint(file), 8)
        length_at, length = file.tell(), read_length(file, wire_type)
        if not number or (position := file.tell() + length) > end:
            raise DecodeError("a field has no number, or runs past the end of its message")
        if wire_type == LENGTH_DELIMITED:
            found.append(Field(number, length_at, position - length, position, message))
    return found


def _outline(file: BinaryIO, field: Field) -> pb.Tensor:
    file.seek(field.start)
    skim(file, field.end, tensor := pb.Tensor())
    return tensor


def _read(file: BinaryIO, field: Field) -> str:
    file.seek(field.start)
    return os.fsdecode(file.read(field.end - field.start))


def _without_data(tensor: StoredTensor) -> pb.Tensor:
    old = tensor.outline
    return pb.Tensor(extents=old.extents, element_type=old.element_type, name=old.name)


def _lineage(field: Field | None) -> Iterator[Field]:
    while field:
        yield field
        field = field.parent


def _varint(value: int) -> bytes:
    shifts = range(0, max(1, value.bit_length()), 7)
    return bytes(value >> shift & 0x7F | (0x80 if value >> shift + 7 else 0) for shift in shifts)
