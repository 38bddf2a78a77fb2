"""An ONNX model as placement sees it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnburst_shared.contract.types import Array

from ....contexts.activations import Activation


@dataclass(eq=False)
class OnnxNode:
    operator: str
    """With its domain in front, unless that is ONNX's own."""
    inputs: list[str]
    """An input that is left out is ""."""
    outputs: list[str]
    attributes: dict[str, Any]
    proto: onnx.NodeProto
    captures: list[str] = field(default_factory=list)
    """What its subgraphs read from outside."""
    activation: Activation = field(default_factory=Activation)
    """Fused into it."""

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captures) if name]

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""


class OnnxGraph:
    def __init__(self, model: onnx.ModelProto, input_names: set[str]) -> None:
        """An initialiser that is among `input_names` is a default, and any other a constant."""
        body = model.graph
        self.model = model
        self.opset = max(o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
        self.nodes = [_node(proto) for proto in body.node]
        self.inputs = input_names
        self.outputs = [value.name for value in body.output]
        self.initialisers = {tensor.name: tensor for tensor in body.initializer}
        self.types = {
            tensor.name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for tensor in body.initializer
        } | {value.name: value.type for value in (*body.value_info, *body.input, *body.output)}
        self._constants = self.initialisers.keys() - input_names

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def array(self, name: str) -> Array:
        return numpy_helper.to_array(self.initialisers[name])

    def add_constant(self, array: Array) -> str:
        name = f"\0{len(self.initialisers)}"  # No model's own name.
        self.initialisers[name] = numpy_helper.from_array(array, name)
        self._constants.add(name)
        return name

    def dtype(self, name: str) -> np.dtype[Any] | None:
        """None for what is no tensor, or of an unknown type."""
        element = self.types[name].tensor_type.elem_type if name in self.types else 0
        return helper.tensor_dtype_to_np_dtype(element) if element else None


def _node(proto: onnx.NodeProto) -> OnnxNode:
    attributes = {
        entry.name: entry.s.decode(errors="replace")
        if entry.type == entry.STRING
        else helper.get_attribute_value(entry)
        for entry in proto.attribute
    }
    domain = "" if proto.domain in ("", "ai.onnx") else f"{proto.domain}."
    outputs = [name for name in proto.output if name]
    captures = list(dict.fromkeys(_captures(proto)))
    return OnnxNode(domain + proto.op_type, list(proto.input), outputs, attributes, proto, captures)


def _captures(node: onnx.NodeProto) -> Iterator[str]:
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            own = {value.name for value in graph.input} | {t.name for t in graph.initializer}
            own.update(name for inner in graph.node for name in inner.output)
            read = [name for inner in graph.node for name in (*inner.input, *_captures(inner))]
            read += [value.name for value in graph.output]
            yield from (name for name in read if name and name not in own)
