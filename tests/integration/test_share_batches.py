"""`share`, the rule of purity: batches, and writes to shared arrays."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import nnburst
from tests.support.drivers import run_client
from tests.support.gates import queued
from tests.support.objects import Tool


def test_waiting_calls_with_equal_arguments_run_as_one(share, gate, driver):
    tool = share(name="batches", batched=["double"], max_batch=4)
    calls = [
        lambda: tool.double([1]),
        lambda: tool.double(rows=[2, 3]),
        lambda: tool.double([4], plus=1),
        lambda: tool.double(np.ones((2, 3))).tolist(),
        lambda: tool.double([5]),
        lambda: tool.double(np.zeros((1, 3))).tolist(),
        lambda: tool.double([6] * 5),
    ]
    expected = [[2], [4, 6], [9], [[2] * 3] * 2, [10], [[0] * 3], [12] * 5]
    assert queued(tool, gate, calls) == expected
    tool.batches = []
    assert queued(tool, gate, calls) == expected
    assert sorted(tool.batches) == [1, 3, 4, 5]
    assert max(driver.model("batches")["batch_sizes"]) == 3


def test_bad_call_fails_alone(share, gate):
    (tool := share(batched=["double"])).double([0])
    first, bad, last = queued(tool, gate, [partial(tool.double, [n]) for n in (1, None, 3)])
    assert (first, type(bad), last, tool.batches) == ([2], TypeError, [6], [1, 3, 1, 1, 1])


FORMS = {
    "an array for each of two labels": lambda x: [x + 1, x + 2],
    "one array in a list": lambda x: [x + 1],
    "a sum": lambda x: x.sum(0),
    "transposed": lambda x: x.T + 0,
    "each row against each": lambda x: x @ x.T,
    "squeezed": lambda x: x.squeeze(),
    "nothing": lambda x: None,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("first", [0, 1, 2])
def test_a_result_never_depends_on_who_else_called(share, gate, driver, form, first):
    class Model(Tool):
        def predict(self, rows):
            return FORMS[self.label](rows)

    model = share(Model, args=[form], name=(name := f"{form} {first}"), batched=["predict"])
    if first:
        model.predict(np.ones((first, 2)))
    for counts in (1, 1), (1, 1, 1), (2, 2), (1, 1):
        inputs = [np.full((count, 2), n + 1.0) for n, count in enumerate(counts)]
        found = queued(model, gate, [partial(model.predict, x) for x in inputs])
        for ours, x in zip(found, inputs, strict=True):
            assert repr(ours) == repr(FORMS[form](x))
    assert driver.model(name)["unbatched_reason"].startswith("predict gave")


class Store(Tool):
    def store(self, rows, returns):
        self.log += rows
        self.batches.append(len(rows))
        return [1 / row for row in rows] if returns else None


def test_a_stateful_call_never_runs_twice(share, gate, driver):
    store = share(Store, name="store", batched=["store"], stateful=True)
    for returns in False, True:
        calls = [partial(store.store, [row], returns) for row in (1, 2, 4)]
        assert queued(store, gate, calls) == ([[1], [0.5], [0.25]] if returns else [None] * 3)
    assert (sorted(store.log), store.batches) == ([1, 1, 2, 2, 4, 4], [1, 1, 1, 1, 2])
    calls = [partial(store.store, [row], True) for row in (8, 0)]
    assert list(map(type, queued(store, gate, calls))) == [ZeroDivisionError] * 2
    good, bad = queued(store, gate, calls)
    assert (good, type(bad), sorted(store.log[6:])) == ([0.125], ZeroDivisionError, [0, 0, 8, 8])
    assert "raised in a batch" in driver.model("store")["unbatched_reason"]


class Writer(Tool):
    def bump(self, rows):
        self.batches.append(len(rows))
        for row in rows:
            row += 1
        return [1 // int(row[0]) for row in rows]

    def fill(self, rows, out):
        out[: len(rows)] = rows
        return rows

    async def later(self, rows):
        self.batches.append(len(rows))
        return 2 * rows


def shared_array(shape, value=0):
    (array := nnburst.empty(shape, "int64"))[...] = value
    return array


@pytest.mark.parametrize("wrap", [lambda x: x, list], ids=["array", "list"])
def test_a_batch_writes_once_to_rows_in_shared_memory(share, gate, wrap):
    (writer := share(Writer, args=[str(wrap)], batched=["bump"])).bump(wrap(shared_array((1, 3))))
    for values in (10, 20, 30), (10, -1, 30):
        arrays = [shared_array((1, 3), value) for value in values]
        queued(writer, gate, [partial(writer.bump, wrap(array)) for array in arrays])
        assert [array.tolist() for array in arrays] == [[[value + 1] * 3] for value in values]
    assert writer.batches == [1, 3, 3, 1, 1, 1]


def test_each_caller_gets_its_own_rows_in_its_own_buffer(share, gate):
    (writer := share(Writer, batched=["fill"])).fill([9], out=shared_array(2))
    outs = [shared_array(2) for _ in range(2)]
    queued(writer, gate, [partial(writer.fill, [n + 1], out=out) for n, out in enumerate(outs)])
    assert [out.tolist() for out in outs] == [[1, 0], [2, 0]]


def test_a_coroutine_batches(share, gate):
    writer = share(Writer, args=["later"], batched=["later"])
    calls = [lambda n=n: asyncio.run(writer.later(np.array([n]))).tolist() for n in range(4)]
    assert (queued(writer, gate, calls), writer.batches) == ([[0], [2], [4], [6]], [1, 3])


def bump_all(_, arrays):
    for array in arrays:
        array += 1


def test_writes_to_shared_arrays_are_seen_past_every_limit(share, driver):
    tool, arrays = share(), [shared_array(40_000) for _ in range(40)]  # A pool each.
    tool.apply(bump_all, arrays)
    assert all((array == 1).all() for array in arrays)
    grid = shared_array((4, 4))
    tool.apply(bump_all, [grid[::-2, 1], grid[0, ::3], grid.T[2:3]])
    assert grid.tolist() == [[1, 0, 1, 1], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 1, 0]]
    for _ in range(1030):
        tool.note(grid)
    tool.apply(bump_all, [grid[0, :2], grid[0, 2:]])
    assert grid[0].tolist() == [2, 1, 2, 2] and tool.log[-1][0].tolist() == [1, 0, 1, 1]
    script = """
        tool = nnburst.share("tests.support.objects:Tool", address=sys.argv[1])
        (inherited := nnburst.empty(2))[...] = 0
        if not (child := os.fork()):
            tool.apply(lambda _, array: array.fill(1), inherited)
            sys.exit(print(inherited))
        os.waitpid(child, 0)
    """
    assert run_client(script, driver.address) == "[1. 1.]\n"


@pytest.mark.parametrize("keywords", [{}, {"concurrency": 2}, {"replicas": 2}], ids=str)
def test_large_batches_from_many_threads(share, keywords):
    tool = share(batched=["double"], **keywords)

    def check(step):
        x = np.full((1 + step % 3, 30_000), step)
        np.testing.assert_array_equal(tool.double(x), 2 * x)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(check, range(150)))
