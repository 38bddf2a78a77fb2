"""An exported graph is right only for the memory layout of its examples. No I/O.

Export drops a copy that the example does not need, turns `reshape` into `view`, and writes
strides into the graph.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from .aliasing import Aliasing, is_composite
from .examples import number

_VIEWS = "aten.view.default", "aten._unsafe_view.default"
_STRIDE_READERS = "as_strided", "_reshape_alias", "sym_stride", "sym_storage_offset"
_STRIDE_DEPENDENT = "view", "_unsafe_view", "resize", "set_", *_STRIDE_READERS


class Layout(NamedTuple):
    order: tuple[int, ...]
    """The axes, from the outermost in memory."""
    strides: tuple[int, ...] = ()
    """Only if the elements must have gaps between them."""
    offset: int = 0

    @property
    def is_contiguous(self) -> bool:
        return self == Layout(tuple(sorted(self.order)))

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        shape = tensor.shape
        if not (strides := self.strides):
            strides = torch.empty_permuted(shape, self.order, device="meta").stride()
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        memory = tensor.new_empty(self.offset + max(0, last + 1))
        return memory.as_strided(shape, strides, self.offset).copy_(tensor)


def input_layout(argument: Node, example_offset: int, aliasing: Aliasing) -> Layout:
    """The layout in which the graph must get this argument."""
    example = argument.meta["val"]
    shape, strides = ([number(n) for n in side] for side in (example.shape, example.stride()))
    if 0 in shape:
        return Layout(tuple(range(len(shape))))
    # This closes gaps as an operator does for its result. Every view still works then.
    dense = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    order = tuple(sorted(range(len(shape)), key=lambda axis: (-dense[axis], shape[axis] == 1)))
    readers = [
        node
        for node in aliasing.memory
        if _name(node).startswith(_STRIDE_READERS) and argument in aliasing.memory[node.args[0]]
    ]
    if not readers:
        return Layout(order)
    if all(a == b for a, b, extent in zip(dense, strides, shape, strict=True) if extent > 1):
        return Layout(order, (), example_offset)
    is_fixed = all(type(stride) is int for stride in example.stride())
    if not is_fixed or _overlaps(shape, strides):
        raise ValueError(
            f"its operator {readers[0].target} relies on the strides {tuple(strides)} of the "
            f"example for {argument.name!r}; export it with a contiguous example"
        )
    return Layout(order, tuple(strides), example_offset)


def _overlaps(shape: list[int], strides: list[int]) -> bool:
    last = 0
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride <= last:
            return True
        last += stride * (extent - 1)
    return False


def convolution_weights(module: GraphModule, aliasing: Aliasing) -> set[int]:
    """The positions of 2-D convolutions' weights; none if another layout could change an answer."""
    weights = set()
    for node in module.graph.nodes:
        name, is_custom = _name(node), getattr(node.target, "namespace", "aten") != "aten"
        if is_custom or name.startswith(_STRIDE_DEPENDENT) or _may_lose_a_write(node, aliasing):
            return set()
        if name.startswith("conv2d."):
            weights.add(node.args[1])
    return aliasing.arguments_in(weights)


def _may_lose_a_write(node: Node, aliasing: Aliasing) -> bool:
    """`flatten` and its kin give a view in one layout, and a copy in another."""
    if not is_composite(node) or not any(r.alias_info for r in node.target._schema.returns):
        return False
    return aliasing.shares_a_write(node)


def loosen_views(module: GraphModule, aliasing: Aliasing) -> None:
    """Lets a view copy where it must, since another device's kernels may give another layout."""
    for part in _graph_modules(module):
        for node in part.graph.nodes:
            if str(node.target) in _VIEWS and not aliasing.shares_a_write(node):
                node.target = torch.ops.aten.reshape.default
        part.recompile()


def _graph_modules(module: GraphModule) -> Iterator[GraphModule]:
    return (part for part in module.modules() if isinstance(part, GraphModule))


def _name(node: Node) -> str:
    return str(node.target).removeprefix("aten.") if node.op == "call_function" else ""
