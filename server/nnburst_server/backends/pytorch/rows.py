"""Finds an operator that mixes rows. Symbolic shapes tell where each tensor has them. No I/O."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from ..rows import blame

_ALONG_DIM = {
    *("argsort", "cat", "cummax", "cummin", "cumprod", "cumsum", "diff", "flip", "gather"),
    *("log_softmax", "logcumsumexp", "roll", "safe_softmax", "softmax", "sort"),
}
_ARITHMETIC = {"add", "div", "floor_divide", "mul", "pow", "remainder", "rsub", "sub"}
_SHAPE_READERS = "sym_", "new_", "assert_", "type_as"


def row_mixing(module: GraphModule, row_extents: Iterable[Any]) -> str:
    """`row_extents` are those of the examples of the model's inputs."""
    rows = _symbols(row_extents)
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            if (schema := getattr(node.target, "_schema", None)) and _mixes(node, schema, rows):
                return blame(str(node.target))
    return ""


def _mixes(node: Node, schema: Any, rows: set[Any]) -> bool:
    def row_axes(tensor: torch.Tensor) -> list[int]:
        return [axis for axis, extent in enumerate(tensor.shape) if rows & _symbols([extent])]

    name = schema.name.partition("::")[2].strip("_")
    given = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
    given |= dict(zip((a.name for a in schema.arguments), node.args, strict=False)) | node.kwargs
    read = [source.meta.get("val") for source in node.all_input_nodes]
    tensors, results = _tensors(read), _tensors([node.meta.get("val")])
    if name in _ARITHMETIC and rows & _symbols(read):  # The number of rows, as an operand.
        return True
    if name.startswith(_SHAPE_READERS) or not any(map(row_axes, tensors)):
        return False
    if results and len(row_axes(results[0])) != 1:  # It has lost the rows, or pairs them.
        return True
    first = tensors[0]
    along = {axis % max(1, first.ndim) for axis in _along(name, given, first.ndim)}
    return not along.isdisjoint(row_axes(first))


def _along(name: str, given: dict[str, Any], rank: int) -> Collection[int]:
    if name in _ALONG_DIM:
        axes = given.get("dim", given.get("dims"))
        return [axes] if isinstance(axes, int) else axes or range(rank)
    if "batch_norm" in name:
        return [0] if given.get("training") or given.get("update_stats") else ()
    if "layer_norm" in name or "rms_norm" in name:
        return range(-len(given["normalized_shape"]), 0)
    if "scaled_dot_product" in name:
        return [-2]
    if name in ("gru", "lstm", "rnn_relu", "rnn_tanh"):
        return [1 if given.get("batch_first") else 0]
    return ()


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(list(values)) if isinstance(leaf, torch.Tensor)]


def _symbols(values: Iterable[Any]) -> set[Any]:
    numbers = (value for value in values if isinstance(value, torch.SymInt | torch.SymFloat))
    return {symbol for number in numbers for symbol in number.node.expr.free_symbols}
