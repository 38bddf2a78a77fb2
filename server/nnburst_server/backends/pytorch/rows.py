"""Follows the rows through an exported graph. Symbolic shapes tell where they are. No I/O."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from ..rows import EVERY_AXIS, RowFindings, blame

_RESHAPES = {"flatten", "reshape", "unflatten", "unsafe_view", "view"}
# Beside those that PyTorch tags as pointwise.
_ALONG_NO_AXIS = {
    *_RESHAPES,
    *("alias", "bernoulli", "broadcast_tensors", "clone", "contiguous", "copy", "detach"),
    *("dropout", "elu", "expand", "exponential", "full", "full_like", "gelu", "hardsigmoid"),
    *("hardswish", "hardtanh", "leaky_relu", "masked_fill", "mish", "new_full", "new_ones"),
    *("new_zeros", "normal", "numpy_T", "ones", "ones_like", "permute", "rand", "rand_like"),
    *("randn", "randn_like", "relu6", "silu", "softplus", "stack", "t", "to", "to_copy"),
    *("transpose", "type_as", "unsqueeze", "where", "zeros", "zeros_like"),
}
_ALONG_DIM = {
    *("all", "amax", "amin", "any", "argmax", "argmin", "argsort", "cat", "chunk", "cummax"),
    *("cummin", "cumprod", "cumsum", "diff", "flip", "gather", "glu", "linalg_vector_norm"),
    *("log_softmax", "logcumsumexp", "logsumexp", "max", "mean", "min", "narrow", "roll"),
    *("safe_softmax", "select", "softmax", "sort", "split", "split_with_sizes", "std", "sum"),
    *("topk", "unbind", "var"),
}
_BATCH_FIRST = {"conv1d": 3, "conv2d": 4, "conv3d": 5, "convolution": 0, "group_norm": 0}
"""With the rank from which the first axis is no channel."""
_POOL = re.compile(r"(adaptive_)?(avg|max)_pool(?P<axes>[123])d(_with_indices)?")
_RECURRENT = "gru", "lstm", "rnn_relu", "rnn_tanh"
_ARITHMETIC = {"add", "div", "floor_divide", "mul", "pow", "remainder", "rsub", "sub"}
_SHAPE_READERS = "sym_", "new_", "assert_", "type_as"
_SIZES = "shape", "size", "sizes"
# Their graphs are followed as any other.
_WRAPPERS = "wrap_with_autocast", "wrap_with_set_grad_enabled"

Axes = Collection[int]


def follow_rows(module: GraphModule, row_extents: Iterable[Any]) -> RowFindings:
    """`row_extents` are those of the examples of the model's inputs."""
    rows, are_apart = _Rows(row_extents), True
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    for node in nodes:
        if (schema := getattr(node.target, "_schema", None)) is None:
            is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
            are_apart &= not is_higher_order or str(node.target) in _WRAPPERS
        elif (call := _Call(node, schema, rows)).mixes_rows():
            return RowFindings(blame(str(node.target)))
        else:
            are_apart = are_apart and call.keeps_rows_apart()
    kinds = {tensor.dtype for tensor in _tensors(node.meta.get("val") for node in nodes)}
    epsilons = [torch.finfo(kind).eps for kind in kinds if kind.is_floating_point]
    return RowFindings("", are_apart, max(epsilons, default=0.0))


class _Rows:
    def __init__(self, extents: Iterable[Any]) -> None:
        self._symbols = _symbols(extents)

    def count_in(self, values: Iterable[Any]) -> bool:
        """Whether any of these numbers depends on the number of rows."""
        return not self._symbols.isdisjoint(_symbols(values))

    def axes(self, tensor: torch.Tensor) -> list[int]:
        return [axis for axis, extent in enumerate(tensor.shape) if self.count_in([extent])]

    def lie_in_blocks(self, tensor: torch.Tensor) -> bool:
        """Whether just one extent depends on the rows, and is a multiple of them."""
        if len(axes := self.axes(tensor)) != 1:
            return False
        extent = _expression(tensor.shape[axes[0]])
        return any(self._symbols.isdisjoint((extent / rows).free_symbols) for rows in self._symbols)

    def leading(self, tensor: torch.Tensor) -> Any:
        """The product of the extents before the rows, which a reshape must keep."""
        return math.prod(map(_expression, tensor.shape[: self.axes(tensor)[0]]))


class _Call:
    def __init__(self, node: Node, schema: Any, rows: _Rows) -> None:
        self._node, self._rows = node, rows
        namespace, _, name = schema.name.partition("::")
        self._name = name.strip("_") if namespace == "aten" else schema.name
        given = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
        given |= dict(zip((a.name for a in schema.arguments), node.args, strict=False))
        self._given: dict[str, Any] = {
            name: torch.fx.node.map_arg(value, lambda source: source.meta.get("val"))
            for name, value in (given | dict(node.kwargs)).items()
        }
        self._first = schema.arguments[0].name if schema.arguments else ""
        self._read = [source.meta.get("val") for source in node.all_input_nodes]
        self._results = _tensors([node.meta.get("val")])

    def mixes_rows(self) -> bool:
        """A trial could miss these, since some mix rows only for rare values."""
        rows, tensors = self._rows, _tensors(self._read)
        if self._name in _ARITHMETIC and rows.count_in(self._read):
            return True
        if self._name.startswith(_SHAPE_READERS) or not any(map(rows.axes, tensors)):
            return False
        if self._results and len(rows.axes(self._results[0])) != 1:  # Lost, or paired.
            return True
        along = self._axes() or {}
        return any(self._crosses(t, along[name]) for name in along for t in self._tensors(name))

    def keeps_rows_apart(self) -> bool:
        """It is enough to ask each call: only one that fails here can hide the rows in a value."""
        rows = self._rows
        if self._name.startswith(("sym_", "assert_")):
            return True
        if any(value is None for value in self._read):  # Nothing is known of it.
            return False
        with_rows = [name for name in self._given if any(map(rows.axes, self._tensors(name)))]
        counted = [n for n, v in self._given.items() if rows.count_in(pytree.tree_leaves(v))]
        if not with_rows and not counted:
            return True
        if (along := self._axes()) is None or not set(counted) <= set(_SIZES):
            return False
        # Some also give tensors without elements, such as statistics that they did not take.
        results = [t for t in self._results if not any(type(n) is int and not n for n in t.shape)]
        if not results or not all(map(rows.lie_in_blocks, results)):
            return False
        if self._name in _RESHAPES and with_rows:
            return bool(rows.leading(self._given["self"]) == rows.leading(self._results[0]))
        return set(with_rows) <= along.keys()

    def _tensors(self, argument: str) -> list[torch.Tensor]:
        return _tensors([self._given.get(argument)])

    def _crosses(self, tensor: torch.Tensor, along: Axes) -> bool:
        return any(axis in along or axis - tensor.ndim in along for axis in self._rows.axes(tensor))

    def _axes(self) -> Mapping[str, Axes] | None:
        """For each argument that may have rows, the axes along which it combines or reorders.

        It treats every position along the other axes alike and apart. None if that is not known.
        """
        name, given, first = self._name, self._given, self._first
        rank = max((tensor.ndim for tensor in self._tensors(first)), default=0)
        if name in _ALONG_NO_AXIS or torch.Tag.pointwise in getattr(self._node.target, "tags", ()):
            return dict.fromkeys(given, ())
        if name in _ALONG_DIM and "other" not in given:
            axes = given.get("dim", given.get("dims"))
            along = [axes] if isinstance(axes, int) else axes or EVERY_AXIS
            return {first: along}
        if name in _BATCH_FIRST:
            return {first: range(1, rank) if rank >= _BATCH_FIRST[name] else EVERY_AXIS}
        if pool := _POOL.fullmatch(name):
            return {first: range(-int(pool["axes"]), 0)}
        if "batch_norm" in name:
            trains = given.get("training") or given.get("update_stats")
            return {first: EVERY_AXIS if trains else [1]}
        if "layer_norm" in name or "rms_norm" in name:
            return {first: range(-len(given["normalized_shape"]), 0)}
        if "scaled_dot_product" in name:
            return dict.fromkeys(("query", "key", "value", "attn_mask"), (-2, -1))
        if name in _RECURRENT and "batch_first" in given:
            return {first: [1 if given["batch_first"] else 0, 2], "hx": [0, -1]}
        return self._axes_of_others()

    def _axes_of_others(self) -> Mapping[str, Axes] | None:
        given, first = self._given, self._first
        match self._name:
            case "linear" | "multinomial":
                return {first: [-1]}
            case "addmm":
                return {first: (), "mat1": [-1]}
            case "bmm" | "matmul" | "mm":
                second = "other" if "other" in given else "mat2"
                return {first: [-1], second: [-2 if given[second].ndim > 1 else -1]}
            case "embedding":
                return {"indices": ()}
            case "slice":
                start, end = given["start"], given["end"]
                if any(isinstance(bound, torch.SymInt) for bound in (start, end)):
                    return None if self._crosses(given[first], [given["dim"]]) else {first: ()}
                is_whole = not start and (end is None or end >= 2**62) and given["step"] == 1
                return {first: () if is_whole else [given["dim"]]}
            case "squeeze" if "dim" in given:  # Either way, it would drop the axis of a lone row.
                axes = [given["dim"]] if isinstance(given["dim"], int) else given["dim"]
                return None if self._crosses(given[first], axes) else {first: ()}
        return None


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(list(values)) if isinstance(leaf, torch.Tensor)]


def _expression(extent: Any) -> Any:
    return extent if isinstance(extent, int) else extent.node.expr


def _symbols(values: Iterable[Any]) -> set[Any]:
    kinds = torch.SymInt | torch.SymFloat | torch.SymBool
    numbers = (value for value in values if isinstance(value, kinds))
    return {symbol for number in numbers for symbol in number.node.expr.free_symbols}
