"""Random programs give the same on a shared object as on a local one."""

import asyncio
import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st


class Node:
    def __init__(self, depth=2):
        self.reset(depth)

    def reset(self, depth=2):
        self.value, self.log = 0, []
        self.children = [Node(depth - 1) for _ in range(2 if depth else 0)]
        self.first = self.children[0] if depth else self
        self.counter = iter(range(99))

    def __len__(self):
        return len(self.children)

    def __getitem__(self, index):
        return self.children[index]

    def state(self):
        return self.value, list(self.log), [child.state() for child in self.children]

    def add(self, number):
        self.log.append(number)
        self.value += 12 // number
        return self

    async def add_later(self, number):
        await asyncio.sleep(0)
        return self.add(number).value

    def scale(self, rows):
        return rows * self.value

    def find(self, number):
        return {"even": [child for child in self.children if child.value % 2 == number % 2]}

    def fresh(self, number):
        return Node(0).add(number or 1)

    def adopt(self, node):
        self.first = node
        return node is self

    def own_iterator(self):
        return self.counter

    def count(self, number):
        try:
            for _ in range(number):
                self.value += (yield self.value) or 1
            return "counted"
        finally:
            self.log.append("closed")

    def walk(self):
        return (child for child in self.children), len(self.children)


def wait(result):
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


# Each takes the program's nodes and streams, a chosen node, and a number.
STEPS = {
    "add": lambda nodes, streams, node, n: node.add(n) is node,
    "await": lambda nodes, streams, node, n: wait(node.add_later(n)),
    "scale": lambda nodes, streams, node, n: node.scale(np.arange(n + 1)).tolist(),
    "read": lambda nodes, streams, node, n: (node.value, list(node.log), len(node), bool(node)),
    "set": lambda nodes, streams, node, n: setattr(node, "value", n),
    "delete": lambda nodes, streams, node, n: delattr(node, "first"),
    "index": lambda nodes, streams, node, n: nodes.append(node[n]),
    "attribute": lambda nodes, streams, node, n: nodes.append(node.first),
    "find": lambda nodes, streams, node, n: nodes.extend(node.find(n)["even"]),
    "iterate": lambda nodes, streams, node, n: [child.add(1).value for child in node],
    "same": lambda nodes, streams, node, n: node is nodes[n % len(nodes)],
    "fresh": lambda nodes, streams, node, n: type(new := node.fresh(n)) is Node and new.state(),
    "copy": lambda nodes, streams, node, n: copy.deepcopy(node).add(1).state(),
    "adopt": lambda nodes, streams, node, n: node.adopt(nodes[n % len(nodes)]),
    "owned": lambda nodes, streams, node, n: next(node.own_iterator()),
    "walk": lambda nodes, streams, node, n: nodes.extend(node.walk()[0]),
    "open": lambda nodes, streams, node, n: streams.append(node.count(n)),
    "next": lambda nodes, streams, node, n: next(streams[-n]),
    "send": lambda nodes, streams, node, n: streams[-1].send(n),
    "throw": lambda nodes, streams, node, n: streams[-n].throw(KeyError(n)),
    "close": lambda nodes, streams, node, n: streams[-n].close(),
    "drop": lambda nodes, streams, node, n: streams.pop() and None,
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 3)),
    min_size=10,
    max_size=40,
)


def run(root, program):
    root.reset()
    nodes, streams, trace = [root], [], []
    for name, choice, number in program:
        try:
            trace.append(STEPS[name](nodes, streams, nodes[choice % len(nodes)], number))
        except Exception as error:
            trace.append((type(error), str(error)))
    for stream in streams:
        stream.close()
    return trace, root.state()


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{}, {"batched": ["scale"]}, {"concurrency": 3}], ids=str)
def test_random_programs(share, keywords):
    shared = share(Node, **keywords)

    @settings(max_examples=100)
    @given(PROGRAMS)
    def check(program):
        assert run(shared, program) == run(Node(), program)

    check()
