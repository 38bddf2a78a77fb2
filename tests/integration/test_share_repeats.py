"""Batches of calls that repeat earlier ones, which the C loop takes and answers."""

import os
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import nnburst
from tests.support.gates import queued
from tests.support.needs import need_module
from tests.support.objects import Tool
from tests.support.waiting import eventually, in_thread

Answer = namedtuple("Answer", "values in_loop calls")
FAIL, CRASH, OTHER_TYPE, AWAIT_CANCELLING = -1, -2, -3, -4


class Device:
    """In place of a GPU's transfers. A result arrives when the loop has asked a few times."""

    linger_seconds = 0.001

    def __init__(self, overlaps):
        self.should_overlap = lambda began: overlaps
        self.under_way = self.most_under_way = 0

    def gather(self, parts, exchanges):
        return None

    def download(self, name, box):
        self.under_way += 1
        self.most_under_way = max(self.most_under_way, self.under_way)
        return SimpleNamespace(box=box, done=iter([False] * 200))

    def has_arrived(self, download):
        return next(download.done, True)

    def take(self, download):
        self.under_way -= 1
        return download.box

    def arrival(self, download, began):
        yield from ()
        return self.take(download)


class Scaler(Tool):
    weight = 1

    def __init__(self, label, way):
        super().__init__(label)
        if way != "host":
            batches = sys.modules["nnburst_server.worker.objects.batches"].Batches
            self.device = device = Device(overlaps=way == "overlapping")
            batches.transfers = property(lambda _: device, lambda *_: None)

    def scale(self, x, offset=0, notes=None):
        frame, in_loop = sys._getframe(), False
        while frame := frame.f_back:
            in_loop |= frame.f_code.co_filename.endswith("objects/repeats.py")
        if notes is not None:
            offset += len(notes)
            notes.append("the next call must not see this")
        if (x == FAIL).any():
            raise KeyError("it was told to fail")
        if (x == CRASH).any():
            os._exit(1)
        while (x == AWAIT_CANCELLING).any() and not nnburst.cancelled():
            pass
        values = (self.weight * x + offset).astype(np.int8 if (x == OTHER_TYPE).any() else x.dtype)
        x[...] = 0  # Its caller's own must stay.
        return Answer(values, np.full(len(x), in_loop), np.full(len(x), len(x)))

    def load_state_dict(self, state):
        self.weight = int(state["weight"])


@pytest.fixture(params=["host", "lingering", "overlapping"])
def way(request):
    return request.param


@pytest.fixture
def callers(share, name, gate, way):
    """Four proxies of one object, each of whose calls of one row go through the loop."""
    keywords = {"args": [name, way], "name": name, "batched": ["scale"]}
    holder, *callers = (share(Scaler, **keywords) for _ in range(5))

    def together(*inputs, **given):
        calls = [partial(c.scale, x, **given) for c, x in zip(callers, inputs, strict=True)]
        return queued(holder, gate, calls, callers)

    eventually(lambda: all(answer.in_loop for answer in together(*map(row, range(4)))))
    return callers, together


def row(value, rows=1):
    return np.full((rows, 3), value, np.float32)


def values_of(answers):
    return [a if isinstance(a, Exception) else a.values[:, 0].tolist() for a in answers]


def test_each_gets_its_own_rows(callers, driver, name):
    proxies, together = callers
    before = driver.model(name)
    answers = together(*(inputs := [row(10 + n) for n in range(4)]))
    assert values_of(answers) == [[10], [11], [12], [13]] == [x[:, 0].tolist() for x in inputs]
    assert all(answer.in_loop and answer.calls == 4 for answer in answers)
    after = driver.model(name)
    assert after["batch_sizes"][4] == before["batch_sizes"][4] + 1
    assert after["executions"] == before["executions"] + 5
    assert values_of([proxies[0].scale(row(7))]) == [[7]]
    assert values_of(answers)[0] == [10]


def test_a_lone_call_stays_in_the_loop(callers):
    """Leaving it would stall the batches around it."""
    proxies, _ = callers
    answers = [proxies[0].scale(row(n)) for n in range(5)]
    assert values_of(answers) == [[n] for n in range(5)]
    assert all(answer.in_loop for answer in answers)


def test_callers_that_call_back_to_back(callers, way):
    def call(number):
        for value in range(1000 * number, 1000 * number + 300):
            assert values_of([proxies[number].scale(row(value))]) == [[value]]
            if not value % 100:
                assert proxies[number].weight == 1

    proxies, _ = callers
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(4)))
    if way != "host":
        assert proxies[0].device.most_under_way == (2 if way == "overlapping" else 1)


def test_calls_that_differ(callers):
    _, together = callers
    assert values_of(together(row(1), row(2, 2), row(3), row(4)[:, :2])) == [[1], [2, 2], [3], [4]]
    for _ in range(6):
        assert values_of(together(*map(row, range(4)), offset=10)) == [[10], [11], [12], [13]]
    for _ in range(6):
        assert values_of(together(*map(row, range(4)), notes=["a"])) == [[1], [2], [3], [4]]
    answers = eventually(
        lambda: [a for a in together(row(1, 2), *map(row, (2, 3, 4))) if a.in_loop[0]][3:]
    )
    assert answers[0].calls[0] == 5


def test_only_a_bad_call_fails(callers):
    _, together = callers
    first, bad, *others = values_of(together(*map(row, (1, FAIL, 3, 4))))
    assert (first, type(bad), others) == ([1], KeyError, [[3], [4]])
    eventually(lambda: all(answer.in_loop for answer in together(*map(row, range(4)))))


def test_a_result_of_another_type(callers):
    answers = callers[1](*map(row, (1, OTHER_TYPE, 3, 4)))
    assert [answer.values.dtype.name for answer in answers] == ["float32", "int8", *["float32"] * 2]


def test_a_crash(callers):
    proxies, _ = callers
    with pytest.raises((nnburst.DeadObjectError, nnburst.StateLostError)):
        proxies[0].scale(row(CRASH))
    assert values_of([proxies[0].scale(row(2))]) == [[2]]


def test_changes_and_streams_come_between_batches(callers, update, driver, name):
    proxies, together = callers
    update({"weight": 2})
    assert values_of(together(*map(row, range(4)))) == [[0], [2], [4], [6]]
    stream = proxies[1].numbers(10**9)
    assert (next(stream), stream.send("back")) == (0, "back")
    waiting = in_thread(proxies[0].scale, row(1))
    eventually(lambda: driver.model(name)["waiting"])
    proxies[1].weight = 3
    stream.close()
    assert values_of([waiting.result()]) == [[3]]


def test_a_caller_that_gives_up(callers, driver, name):
    proxies, _ = callers
    handle = proxies[0].__nnburst_target__.handle
    handle.call_timeout = 0.2
    with pytest.raises(nnburst.MissedDeadlineError):
        proxies[0].scale(row(AWAIT_CANCELLING))
    handle.call_timeout = None
    assert values_of([proxy.scale(row(5)) for proxy in proxies]) == [[5]] * 4
    assert not driver.model(name)["restarts"]


class Describer:
    def describe(self, x, y=None, z=None):
        facts = [type(x).__name__, str(x.dtype), x.tolist(), x is y, repr(y), repr(z)]
        return [facts] * len(x)


@pytest.mark.parametrize("batched", [["describe"], {"describe": ["x", "y"]}])
def test_calls_that_only_look_alike(share, batched):
    """The client remembers how it has taken a call apart."""
    shared, own = share(Describer, batched=batched), Describer()
    x, other = np.arange(6.0).reshape(2, 3), np.ones((2, 3))
    (frozen := x + 1).setflags(write=False)
    (lent := nnburst.empty(x.shape, x.dtype))[...] = 7
    turned, strided = np.asfortranarray(x), np.arange(12.0).reshape(2, 6)[:, ::2]
    calls = [((a,), {}) for a in (x, other, frozen, lent, turned, strided, x.astype(">f8"), x[:1])]
    calls += [((x, y), {}) for y in (0.0, -0.0, 0, False, None, other, x + 2, np.array(1.0))]
    calls += [((x, np.array(2.0)), {}), ((x,), {"y": 1}), ((x,), {"z": 1}), ((x,), {"z": other})]
    calls += [((), {"x": x, "y": other}), ((), {"y": x, "x": other})]
    calls += [((x, x), {})] * (type(batched) is dict)
    for args, kwargs in 2 * [call for call in calls for _ in range(3)]:
        assert shared.describe(*args, **kwargs) == own.describe(*args, **kwargs)


@pytest.mark.slow
def test_tensors_that_only_look_alike(share):
    torch, shared = need_module("torch"), share(Describer, batched={"describe": ["x", "y"]})
    x, other = torch.arange(6.0).reshape(2, 3), torch.ones(2, 3)
    calls = [(x, other), (other, x), (x, x), (x.numpy(), other), (x.T.contiguous().T, other)]
    for args in 2 * [call for call in calls for _ in range(3)]:
        assert shared.describe(*args) == Describer().describe(*args)
