"""Plain objects in place of the descriptions that onnxruntime's sessions give."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nnburst_shared.contract.elements import name_of
from nnburst_shared.contract.types import UNKNOWN, TensorSpec

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double", "float8_e8m0fnu": "float8e8m0"}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str] = field(default_factory=dict)
    description: str = ""
    domain: str = ""
    graph_description: str = ""
    graph_name: str = ""
    producer_name: str = ""
    version: int = 0


class AssignedNode(NamedTuple):
    name: str
    domain: str
    op_type: str


class AssignedSubgraph(NamedTuple):
    ep_name: str
    nodes: list[AssignedNode]

    def get_nodes(self) -> list[AssignedNode]:
        return self.nodes


def node_arg(spec: TensorSpec, structure_shapes: Mapping[str, Any]) -> NodeArg:
    if spec.value_type:
        return NodeArg(spec.name, spec.value_type, structure_shapes[spec.name])
    name = name_of(spec.dtype)
    names = spec.dimension_names or [""] * len(spec.shape or ())
    return NodeArg(
        spec.name,
        f"tensor({_ONNX_TYPE_NAMES.get(name, name.replace('float8_', 'float8'))})",
        [n or None if e == UNKNOWN else e for e, n in zip(spec.shape or (), names, strict=True)],
    )
