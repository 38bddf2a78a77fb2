"""Runs an exported program in half precision, by the rules of `torch.autocast`."""

import torch
from torch.fx import GraphModule, Node

from nnburst_shared.contract.errors import InvalidArgumentError

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": None, None: None}
_LOWERED = {"addmm", "bmm", "conv1d", "conv2d", "conv3d", "convolution", "linear", "matmul", "mm"}
_TRANSPOSES = {"permute", "t", "transpose"}


def chosen_dtype(name: object) -> torch.dtype | None:
    """None runs the program as it was exported."""
    if not isinstance(name, str | None) or name not in _DTYPES:
        raise InvalidArgumentError(f"the option 'dtype' is 'float16' or 'bfloat16', not {name!r}")
    return _DTYPES[name]


def drop_dtype_assertions(module: GraphModule) -> None:
    """Export records each tensor's dtype before a cast, and checks it in every run."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in list(part.graph.nodes):
                if _name(node) == "_assert_tensor_metadata":
                    part.graph.erase_node(node)
            part.recompile()


def lowered_arguments(module: GraphModule) -> set[int]:
    """The positions of the arguments that autocast would convert again in every run."""

    def is_lowered(node: Node) -> bool:
        return bool(node.users) and all(
            _name(user) in _LOWERED or (_name(user) in _TRANSPOSES and is_lowered(user))
            for user in node.users
        )

    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    return {position for position, node in enumerate(placeholders) if is_lowered(node)}


def _name(node: Node) -> str:
    schema = getattr(node.target, "_schema", None)
    return schema.name.removeprefix("aten::") if schema else ""
