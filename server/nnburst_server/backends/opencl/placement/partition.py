"""Splits a graph into runs of nodes that each go to one device. No I/O."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from .graph import OnnxGraph, OnnxNode


class NodeGroup(NamedTuple):
    on_accelerator: bool
    nodes: list[OnnxNode]
    inputs: list[str]
    """Constants aside."""
    outputs: list[str]


def partition(graph: OnnxGraph, accelerates: Callable[[OnnxNode], bool]) -> list[NodeGroup]:
    """Stays on a device for as long as any of its nodes is ready, which keeps the runs few."""
    side = {node: accelerates(node) for node in graph.nodes}
    produced = {name for node in graph.nodes for name in node.outputs}
    missing = {node: set(node.reads) & produced for node in graph.nodes}
    readers = defaultdict(list)
    ready: dict[bool, deque[OnnxNode]] = {True: deque(), False: deque()}
    for node, names in missing.items():
        for name in names:
            readers[name].append(node)
        if not names:
            ready[side[node]].append(node)

    groups: list[tuple[bool, list[OnnxNode]]] = []
    current = False
    while ready[True] or ready[False]:
        nodes = []
        while ready[current]:
            nodes.append(node := ready[current].popleft())
            for name in node.outputs:
                for reader in readers[name]:
                    missing[reader].remove(name)
                    if not missing[reader]:  # In front, so that its input's lifetime is short.
                        ready[side[reader]].appendleft(reader)
        if nodes:
            groups.append((current, nodes))
        current = not current

    runs, needed = [], set(graph.outputs)
    for on_accelerator, nodes in reversed(groups):
        own = dict.fromkeys(name for node in nodes for name in node.outputs)
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        inputs = [name for name in read if name not in own and not graph.is_constant(name)]
        runs.append(
            NodeGroup(on_accelerator, nodes, inputs, [name for name in own if name in needed])
        )
        needed.update(inputs)
    return runs[::-1]
