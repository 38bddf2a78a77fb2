"""What an exported graph does besides computing. No I/O."""

import torch
from torch.fx import GraphModule, Node

_STRIDE_DEPENDENT = ("view", "_unsafe_view", "as_strided", "sym_stride")


def mutated_arguments(module: GraphModule) -> set[int]:
    """The positions of the arguments that it writes to, directly or through a view."""
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    written: list[object] = []
    for node in module.graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            for position, formal in enumerate(schema.arguments):
                if formal.alias_info and formal.alias_info.is_write:
                    is_positional = position < len(node.args)
                    given = node.args[position] if is_positional else node.kwargs.get(formal.name)
                    written += given if isinstance(given, list | tuple) else [given]
        for inner in node.all_input_nodes:
            if inner.op == "get_attr" and isinstance(
                body := getattr(module, inner.target, 0), GraphModule
            ):
                operands = [n for n in node.all_input_nodes if n.op != "get_attr"]
                written += operands if mutated_arguments(body) else []
    roots = {_viewed(node) for node in written if isinstance(node, Node)}
    return {position for position, node in enumerate(placeholders) if node in roots}


def _viewed(node: Node) -> Node:
    while node.args and isinstance(node.args[0], Node):
        schema = getattr(node.target, "_schema", None)
        is_view = schema and schema.returns and schema.returns[0].alias_info
        if not is_view and getattr(node.target, "__name__", "") != "getitem":
            break
        node = node.args[0]
    return node


def convolution_weights(module: GraphModule) -> set[int]:
    """The positions of 2-D convolutions' weights; none if any operator depends on strides."""
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    weights = set()
    for node in module.graph.nodes:
        if node.op == "call_function":
            name = str(node.target).removeprefix("aten.")
            if name.startswith(_STRIDE_DEPENDENT):
                return set()
            if name.startswith("conv2d."):
                weights.add(node.args[1])
        elif node.op == "get_attr":
            return set()
    return {position for position, node in enumerate(placeholders) if node in weights}


def can_be_captured(module: GraphModule) -> bool:
    """A CUDA graph cannot read a value on the host, or touch the host's tensors."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            value = node.meta.get("val")
            if (
                node.meta.get("unbacked_bindings")
                or isinstance(node.target, torch._ops.HigherOrderOperator)
                or (isinstance(value, torch.Tensor) and value.device.type == "cpu" and value.ndim)
            ):
                return False
    return True
