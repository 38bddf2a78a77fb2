"""What an exported graph does besides computing. No I/O."""

import torch
from torch.fx import GraphModule


def can_be_captured(module: GraphModule) -> bool:
    """A CUDA graph cannot read a value on the host."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            is_control_flow = isinstance(node.target, torch._ops.HigherOrderOperator)
            if is_control_flow or node.meta.get("unbacked_bindings"):
                return False
    return True
