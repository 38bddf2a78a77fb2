"""Which tensors of an exported graph share memory, and which are written. No I/O.

Schemas do not tell it all. `dropout` and `type_as` may return their argument itself, and an
operator that is made of others may write to one. So each operator is also tried on tensors without
data. What cannot be tried is taken to return its arguments.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from .examples import number

Memory = frozenset[Node]
"""A node, and the earlier ones with which it may share memory."""

# They share and write nothing, and trying them takes as long as their sequences are.
_RECURRENT = "aten::gru", "aten::lstm", "aten::rnn_relu", "aten::rnn_tanh"


class _Effect(NamedTuple):
    """What an operator does with its operands, by their positions."""

    returned: set[int]
    written: set[int]


class _Described(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Aliasing:
    def __init__(self, module: GraphModule, dtypes_may_change: bool) -> None:
        self.memory: dict[Node, Memory] = {}
        self._last_write: dict[Node, int] = {}
        self._made_at: dict[Node, int] = {}
        self._dtypes_may_change = dtypes_may_change
        self._trials: dict[str, _Effect] = {}
        self._arguments = module.graph.find_nodes(op="placeholder")
        self._results = self._follow(module, [frozenset([node]) for node in self._arguments])

    @property
    def written_arguments(self) -> set[int]:
        return self.arguments_in(self._last_write)

    def shares_a_write(self, view: Node) -> bool:
        """Whether the memory that it views is written after it has been made."""
        made_at = self._made_at[view]
        return any(self._last_write.get(node, -1) > made_at for node in self.memory[view])

    def arguments_in(self, memory: Iterable[Node]) -> set[int]:
        """The positions of the graph's arguments among these nodes."""
        nodes = set(memory)
        return {position for position, node in enumerate(self._arguments) if node in nodes}

    def arguments_behind(self, result: int) -> set[int]:
        """The positions of those that the graph's result at this position may be a view of."""
        return self.arguments_in(self._results[result])

    def _follow(self, module: GraphModule, arguments: Sequence[Memory]) -> list[Memory]:
        memory, given = self.memory, iter(arguments)
        parts: dict[Node, list[Memory]] = {}
        for node in module.graph.nodes:
            if node.op == "placeholder":
                memory[node] = next(given)
            elif node.op == "output":
                return [self._memory_of([leaf]) for leaf in pytree.tree_leaves(node.args)]
            elif hasattr(node.target, "_schema"):
                memory[node] = self._follow_operator(node) | {node}
            elif bodies := _bodies(module, node):
                parts[node] = self._follow_bodies(node, bodies)
                memory[node] = frozenset([node]).union(*parts[node])
            elif getattr(node.target, "__name__", "") == "getitem" and node.args[0] in parts:
                memory[node] = parts[node.args[0]][node.args[1]] | {node}
            else:
                memory[node] = self._memory_of(node.all_input_nodes) | {node}
        raise ValueError("its graph has no output")

    def _follow_bodies(self, node: Node, bodies: Sequence[GraphModule]) -> list[Memory]:
        """For control flow, and blocks such as `no_grad`. Their operands come last."""
        leaves = pytree.tree_leaves(node.args)
        last = max(at for at, leaf in enumerate(leaves) if getattr(leaf, "op", "") == "get_attr")
        operands = [self._memory_of([leaf]) for leaf in leaves[last + 1 :]]
        anything, returned = self._memory_of(node.all_input_nodes), []
        for body in bodies:
            count = len(body.graph.find_nodes(op="placeholder"))
            given = operands if count == len(operands) else [anything] * count
            returned.append(self._follow(body, given))
        if len(set(map(len, returned))) == 1:
            return [frozenset().union(*branches) for branches in zip(*returned, strict=True)]
        return [anything] * max(map(len, returned))

    def _follow_operator(self, node: Node) -> Memory:
        operands = node.all_input_nodes
        declared = _declared_effect(node)
        # An extent of 1, or equal types, can make a copy needless.
        usual, smallest = self._try(node, None), self._try(node, 1)
        if not usual and is_composite(node):
            declared.returned.update(range(len(operands)))
        effects = [effect for effect in (declared, usual, smallest) if effect]
        self._made_at[node] = moment = len(self._made_at)
        written = self._memory_of(operands[at] for e in effects for at in e.written)
        self._last_write |= dict.fromkeys(written, moment)
        return self._memory_of(operands[at] for e in effects for at in e.returned)

    def _try(self, node: Node, symbols: int | None) -> _Effect | None:
        if node.target._schema.name in _RECURRENT:
            return _Effect(set(), set())

        def describe(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return number(value, symbols)
            is_lowered = symbols and self._dtypes_may_change and value.is_floating_point()
            shape = tuple(number(extent, symbols) for extent in value.shape)
            return _Described(shape, torch.float32 if is_lowered else value.dtype)

        try:
            operands = [describe(operand.meta["val"]) for operand in node.all_input_nodes]
            call = map_arg((node.args, node.kwargs), lambda n: f"%{node.all_input_nodes.index(n)}")
            if (key := f"{node.target}{call}{operands}") not in self._trials:
                self._trials[key] = _observed_effect(node, operands)
        except Exception:  # It needs data, or other extents.
            return None
        return self._trials[key]

    def _memory_of(self, values: Iterable[Any]) -> Memory:
        return frozenset().union(*(self.memory[v] for v in values if isinstance(v, Node)))


def is_composite(node: Node) -> bool:
    """Whether it is made of other operators, which it chooses as it runs."""
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_operator and bool(node.target._can_decompose())


def _bodies(module: GraphModule, node: Node) -> list[GraphModule]:
    found = (getattr(module, n.target, None) for n in node.all_input_nodes if n.op == "get_attr")
    return [body for body in found if isinstance(body, GraphModule)]


def _declared_effect(node: Node) -> _Effect:
    schema, effect = node.target._schema, _Effect(set(), set())
    given = dict(zip((a.name for a in schema.arguments), node.args, strict=False)) | node.kwargs
    # The kernels of batch_norm and its kin write their statistics without marking them.
    keeps_statistics = (
        given.get("training") or given.get("use_input_stats") or "_stats" in schema.name
    )
    for formal in schema.arguments:
        leaves = pytree.tree_leaves(given.get(formal.name))
        operands = [node.all_input_nodes.index(leaf) for leaf in leaves if isinstance(leaf, Node)]
        if formal.alias_info:
            effect.returned.update(operands)
        if formal.is_write or (keeps_statistics and formal.name.startswith("running_")):
            effect.written.update(operands)
    return effect


def _observed_effect(node: Node, described: Sequence[Any]) -> _Effect:
    operands = [
        torch.empty(value.shape, dtype=value.dtype, device="meta")
        if isinstance(value, _Described)
        else value
        for value in described
    ]
    tensors = {at: value for at, value in enumerate(operands) if isinstance(value, torch.Tensor)}
    if not tensors:  # It can share nothing, and might make a real tensor.
        return _Effect(set(), set())
    storages = {at: tensor.untyped_storage()._cdata for at, tensor in tensors.items()}
    call = map_arg((node.args, node.kwargs), lambda n: operands[node.all_input_nodes.index(n)])
    args, kwargs = pytree.tree_map_only(torch.device, lambda _: torch.device("meta"), call)
    with torch.no_grad():
        returned = set(_storages(node.target(*args, **kwargs)))
    return _Effect(
        {at for at, storage in storages.items() if storage in returned},
        {at for at, tensor in tensors.items() if tensor._version},
    )


def _storages(result: Any) -> Iterator[int]:
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            yield leaf.untyped_storage()._cdata
