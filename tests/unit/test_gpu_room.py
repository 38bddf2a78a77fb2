"""The rules for a GPU's memory, and for an object's `device`."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnburst
from nnburst_server.daemon.catalogue.gpu_room import Gpu, Holder, Need, Plan, plan_room
from nnburst_server.daemon.catalogue.room import Resident
from nnburst_shared.objects.nesting import replace_dense

GB = 1 << 30


def holder(name, size, used_at=0, may_go_at=0, is_slow=False):
    return Holder(Resident(name, size * GB, used_at, may_go_at), is_slow)


def plan(free, size, holders=(), last=(), **need):
    gpu = Gpu(80 * GB, free * GB)
    return plan_room(gpu, Need(size * GB, **need), lambda: holders, lambda: last, now=10)


def test_nobody_is_looked_at_while_there_is_room():
    assert plan_room(Gpu(80 * GB, 9 * GB, GB, 16 * GB), Need(4 * GB), None, None, 0).is_met


def test_a_reserve_is_kept_if_it_can_be():
    assert plan(4, 4, [holder("new", 1, 2), holder("old", 1, 1)]).victims == ["old"]
    assert plan(4, 4).is_met
    assert plan(4, 4, [holder("a", 1, is_slow=True)]).is_met


def test_a_turn_is_waited_out():
    assert plan(0, 3, [holder("a", 4, may_go_at=11)]) == Plan(victims=[])


def test_others_stay_while_a_long_call_is_in_the_way():
    holders = holder("small", 1), holder("slow", 8, is_slow=True)
    assert plan(0, 4, holders) == Plan(victims=["slow"], is_slow=True)


def test_a_failure_counts_whatever_the_figures_say():
    assert plan(50, 1, [holder("a", 1), holder("b", 1, 1)], has_failed=True).victims == ["a"]
    assert plan(50, 1, has_failed=True).is_refused


def test_a_limit_refuses_no_wake():
    gpu = Gpu(taken=3 * GB, limit=6 * GB)
    assert plan_room(gpu, Need(4 * GB), list, list, 0).is_refused
    assert plan_room(gpu, Need(4 * GB, may_be_refused=False), list, list, 0).is_met


sizes = st.lists(st.integers(1, 9), max_size=6)


@given(sizes, sizes, st.integers(0, 9), st.integers(1, 30), st.integers(8, 40))
def test_following_the_plans_ends_within_the_limit_or_with_nobody_moved(
    first, last, fixed, size, limit
):
    groups = [[holder((k, n), s, n) for n, s in enumerate(g)] for k, g in enumerate((first, last))]
    for _ in range(len(first) + len(last) + 1):
        taken = fixed * GB + sum(h.resident.size for group in groups for h in group)
        found = plan_room(
            Gpu(taken=taken, limit=limit * GB), Need(size * GB), *(g.copy for g in groups), 10
        )
        if not found.victims:
            break
        groups = [[h for h in group if h.resident.model not in found.victims] for group in groups]
    if fixed + size > limit:
        assert found.is_refused and list(map(len, groups)) == [len(first), len(last)]
    else:
        assert found.is_met and taken + size * GB <= limit * GB


@dataclass(frozen=True)
class Record:
    value: object


def test_arrays_are_replaced_in_any_container():
    def nested(leaf):
        pair = namedtuple("Pair", "a b")(leaf, "text")
        return [(leaf, 1), {"k": OrderedDict(x=Record([leaf]))}, pair]

    assert replace_dense(nested(np.ones(2)), len) == nested(2)
    first, second = replace_dense([twice := np.ones(2), twice], list)
    assert first is second
    assert replace_dense(same := nested(None), len) is same


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device": "gpu"}, "'cuda', 'cuda:1' or 'cpu', not 'gpu'"),
        ({"cuda_graphs": True, "batched": ["get"]}, "needs device='cuda'"),
        ({"cuda_graphs": True, "device": "cuda"}, "the methods in `batched`"),
        (
            {"cuda_graphs": True, "device": "cuda", "batched": ["get"], "stateful": True},
            "extra run",
        ),
        (
            {"cuda_graphs": True, "device": "cuda", "batched": ["get"], "concurrency": 2},
            "extra run",
        ),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(nnburst.InvalidArgumentError, match=message):
        nnburst.share(dict, **keywords)
