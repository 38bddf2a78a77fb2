"""Merges nodes, so that fewer kernels run. No I/O."""

from collections import Counter
from dataclasses import replace

import numpy as np

from ...contexts.activations import Activation, Function
from .operators import OPERATORS
from .operators.elementwise import batch_norm_terms
from .placement.activations import activation_of
from .placement.graph import OnnxGraph, OnnxNode
from .placement.partition import NodeGroup

ACTIVATION = "nnburst.Activation"


def fuse(run: NodeGroup, graph: OnnxGraph) -> list[OnnxNode]:
    """The run's nodes, in which an activation that stands alone has the operator ACTIVATION."""
    readers = Counter(name for node in run.nodes for name in set(node.reads)) + Counter(run.outputs)
    nodes = [_as_activation(node, graph) for node in run.nodes]
    producers = {node.outputs[0]: node for node in nodes}
    gone = set()
    for node in nodes:
        if node.operator == "Mul" and (gate := _merge_gate(node, producers, readers)):
            gone.add(gate)
            readers[node.inputs[0]] -= 1
        source = producers.get(node.inputs[0])
        if (
            source
            and readers[node.inputs[0]] == 1
            and source.activation == Activation()
            and (_merge_activation(source, node) or _merge_batch_norm(source, node, graph))
        ):
            gone.add(node)
            source.outputs = node.outputs
            producers[node.outputs[0]] = source
    return [node for node in nodes if node not in gone]


def _as_activation(node: OnnxNode, graph: OnnxGraph) -> OnnxNode:
    if activation := activation_of(node, graph):
        return replace(node, operator=ACTIVATION, inputs=node.inputs[:1], activation=activation)
    return replace(node)


def _merge_gate(
    product: OnnxNode, producers: dict[str, OnnxNode], readers: Counter[str]
) -> OnnxNode | None:
    """Swish and hard swish, as exporters write them: x times a gate of x."""
    for x, gated in product.inputs, product.inputs[::-1]:
        gate = producers.get(gated)
        if gate and gate.operator == ACTIVATION and gate.inputs == [x] and readers[gated] == 1:
            function, a, b = gate.activation
            if function == Function.LOGISTIC:
                product.activation = Activation(Function.SWISH, 1.0)
            elif function == Function.HARD_SIGMOID and np.allclose((a, b), (1 / 6, 0.5), 1e-6, 0):
                product.activation = Activation(Function.HARD_SWISH)
            else:
                continue
            product.operator, product.inputs = ACTIVATION, [x]
            return gate
    return None


def _merge_activation(source: OnnxNode, node: OnnxNode) -> bool:
    if merges := node.operator == ACTIVATION and OPERATORS[source.operator].fuses_activation:
        source.activation = node.activation
    return merges


def _merge_batch_norm(source: OnnxNode, node: OnnxNode, graph: OnnxGraph) -> bool:
    if (
        node.operator != "BatchNormalization"
        or source.operator not in ("Conv", "ConvTranspose")
        or not all(graph.is_constant(name) for name in source.inputs[1:] if name)
    ):
        return False
    scale, shift = batch_norm_terms(node, graph.array)
    weights, groups = graph.array(source.inputs[1]), source.attributes.get("group", 1)
    is_transposed = source.operator == "ConvTranspose"
    if scale.size != (weights.shape[1] * groups if is_transposed else len(weights)):
        return False  # The node's own check will say so.
    if is_transposed:
        by_group = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        scaled = by_group * scale.reshape(groups, 1, -1, 1)
    else:
        scaled = weights.reshape(len(weights), -1) * scale[:, None]
    bias = graph.array(source.input(2)) * scale + shift if source.input(2) else shift
    source.inputs = [
        source.inputs[0],
        *map(graph.add_constant, (scaled.reshape(weights.shape), bias)),
    ]
    return True
