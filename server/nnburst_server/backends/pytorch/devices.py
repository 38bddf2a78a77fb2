"""Moves an exported program to the device on which it is to run.

PyTorch's own pass parts weights that share memory, and fails on examples with gaps.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..capture_gate import gate
from .weights import copy_tensors


def move(program: torch.export.ExportedProgram, device: torch.device) -> None:
    with gate:
        _move_weights(program, device)
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                _move_operator(node, device)
            module.recompile()


def _move_weights(program: torch.export.ExportedProgram, device: torch.device) -> None:
    stored = {**program.state_dict, **program.constants}
    elsewhere = {n: t for n, t in stored.items() if torch.is_tensor(t) and t.device != device}
    for name, moved in copy_tensors(elsewhere, device).items():
        if isinstance(stored[name], torch.nn.Parameter):
            moved = torch.nn.Parameter(moved, requires_grad=False)
        (program.constants if name in program.constants else program.state_dict)[name] = moved


def _move_operator(node: Node, device: torch.device) -> None:
    node.args = tuple(device if isinstance(given, torch.device) else given for given in node.args)
    if "device" in node.kwargs:
        node.update_kwarg("device", device)
    if not (schema := getattr(node.target, "_schema", None)):
        return
    takes_device = any(a.name == "device" and a.kwarg_only for a in schema.arguments)
    values = (source.meta.get("val") for source in node.all_input_nodes)
    if takes_device and not any(isinstance(value, torch.Tensor) for value in values):
        node.update_kwarg("device", device)  # A new tensor, which would be the CPU's by default.
    if schema.name == "aten::_scaled_dot_product_flash_attention_for_cpu" and device.type != "cpu":
        node.target = _attention


def _attention(
    query: Any, key: Any, value: Any, dropout_p: float = 0.0, is_causal: bool = False, **given: Any
) -> tuple[Any, None]:
    attend = torch.nn.functional.scaled_dot_product_attention
    result = attend(query, key, value, dropout_p=dropout_p, is_causal=is_causal, **given)
    # The graph's views rely on the layout that the CPU's kernel gives.
    return torch.empty_like(query).copy_(result), None
