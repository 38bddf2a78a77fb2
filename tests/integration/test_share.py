"""`share`: the proxy, its values, its errors and its streams."""

import asyncio
import collections
import dataclasses
import gc
import os
import pickle
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import nnburst
from tests.support.drivers import client, kill, mapped_pools, own_shm_entries, run_client
from tests.support.objects import PickyError, Tool
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def common(driver):
    """For tests that leave the object's state alone."""
    with nnburst.share(Tool, name="common", address=driver.address) as shared:
        yield shared


@pytest.fixture(params=["call", "await"])
def call(request):
    """Calls a method in either way."""
    if request.param == "call":
        return lambda method, *args: method(*args)
    return lambda method, *args: asyncio.run(method.run_async(*args))


def test_methods_attributes_and_special_methods(share):
    tool = share()
    assert (tool(3), tool(x=3, factor=5), tool.add(), tool.add(amount=2)) == (6, 15, 1, 3)
    assert (tool.count, tool.limit, len(tool), tool["a"]) == (3, 7, 3, 1)
    assert tool.pid != os.getpid() and {"add", "count"} <= set(dir(tool))
    assert not hasattr(tool, "missing") and not hasattr(tool, "__array__")
    assert tool.close() == "the object's own close" and tool.query() == (1,)
    tool.apply(lambda own: setattr(own, "added_later", lambda: own.count))
    assert tool.added_later() == 3
    nnburst.release(tool)
    with pytest.raises(nnburst.ClosedError):
        tool.add()


def test_without_the_extension(share, monkeypatch):
    monkeypatch.setenv("NNBURST_POLLING", "0")
    tool = share()
    assert [len(tool.echo(bytes(size))) for size in (1, 2, 3, 99999, 4)] == [1, 2, 3, 99999, 4]


ARRAYS = arrays.arrays(
    arrays.nested_dtypes(max_leaves=2), arrays.array_shapes(min_dims=0, min_side=0)
)
VIEWS = ARRAYS | ARRAYS.map(lambda a: a.T) | ARRAYS.map(lambda a: a[::-2] if a.ndim else a)
LEAVES = VIEWS | st.none() | st.integers() | st.text() | st.integers(0, 99999).map(bytes)
NESTED = st.recursive(LEAVES, lambda s: st.lists(s, max_size=3) | st.tuples(s, s), max_leaves=5)


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, repr(value.tolist()), value.flags.writeable
    return (type(value), *map(plain, value)) if isinstance(value, list | tuple) else value


@settings(max_examples=80)
@given(NESTED)
def test_values_come_back_as_they_went(common, value):
    assert plain(common.echo(value)) == plain(value)


def test_unusual_values(common, call):
    same = np.ones(3)
    masked, objects = np.ma.array([1, 2], mask=[0, 1]), np.array([{1}, "a"], object)
    found = call(common.echo, [same, same, masked, objects, same.astype(ml_dtypes.bfloat16)])
    assert found[0] is found[1] and found[2].tolist() == [1, None]
    assert found[3].tolist() == [{1}, "a"] and found[4].dtype == ml_dtypes.bfloat16
    assert call(common.echo, lambda x: x + len(same))(1) == 4


def test_results_are_the_callers_and_kept_arguments_stay_intact(share, call):
    tool = share()
    sizes = 3, 3, 3, 500_000, 500_000, 500_000, 2, 2_000_000, 5
    results = [call(tool.echo, np.full(size, n)) for n, size in enumerate(sizes)]
    call(tool.keep, {"deep": [np.arange(999_999)]})
    call(tool.echo, np.zeros(999_999, int))
    assert tool.kept["deep"][0].tolist() == list(range(999_999))
    nnburst.release(tool)
    assert [(r.size, r.min(), r.max()) for r in results] == [(s, n, n) for n, s in enumerate(sizes)]


@pytest.mark.parametrize("size", [16, 1_000_000])
def test_shared_arrays_are_not_copied_and_can_be_kept(share, driver, size):
    tool, frames = share(name=(name := f"frames{size}")), nnburst.empty((3, size), "int32")
    for step in range(6):
        frames[...] = 0
        tool.apply(lambda _, found, n: found["x"][0].fill(n), {"x": [frames[step % 3]]}, step + 1)
        assert frames.sum() == frames[step % 3].sum() == size * (step + 1)
    row = driver.model(name)
    assert (row["bytes_copied"], row["bytes_imported"]) == (0, 6 * 4 * size)
    frames[...] = np.arange(3)[:, None]
    tool.keep(frames[1])
    frames[...] = 9
    assert tool.apply(lambda _, row: int(row.max()), frames[1]) == 9
    worker, [pool] = driver.worker(name), {nnburst._calls.slabs.locate(frames)[0].name}
    del frames
    assert set(tool.kept.tolist()) == {1}
    eventually(lambda: size < 99 or pool not in mapped_pools(worker))


def test_object_may_keep_more_arrays_than_a_process_may_have_mappings(share):
    tool, frame = share(), nnburst.empty(4, "int32")
    before = len(Path(f"/proc/{tool.pid}/maps").read_text().splitlines())
    for step in range(2500):
        frame[...] = step
        tool.note(frame)
    assert [kept[0] for kept in tool.log] == list(range(2500))
    assert len(Path(f"/proc/{tool.pid}/maps").read_text().splitlines()) < before + 2400


def test_classes_that_travel_by_value_stay_themselves(share):
    @dataclasses.dataclass
    class Point:
        x: int

    class LocalError(KeyError):
        pass

    def shift(point):
        if not isinstance(point, Point):
            raise LocalError(point)
        return Point(point.x + 1)

    shifted, late = share(lambda: shift), collections.namedtuple("Late", "a")
    assert [shifted(Point(n)) for n in range(3)] == [Point(1), Point(2), Point(3)]
    with pytest.raises(LocalError) as caught:
        shifted(late(1))
    assert type(caught.value.args[0]) is late


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        PickyError(3, reason="no"),
        FileNotFoundError(2, "gone", "a.txt"),
        SystemExit(3),
        nnburst.DeadObjectError("its own"),
        ExceptionGroup("both", [ValueError(1), PickyError(1, reason="inner")]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_exceptions_have_their_class_and_the_workers_traceback(common, error):
    with pytest.raises(type(error)) as caught:
        common.throw(error)
    assert (type(caught.value), str(caught.value)) == (type(error), str(error))
    assert vars(caught.value) == vars(error)
    assert "in throw\n" in "".join(traceback.format_exception(caught.value))
    assert common.echo(1) == 1


def test_what_cannot_be_pickled_is_named(common, call):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    def raise_with_lock(tool):
        raise ValueError(tool.lock)

    pid = common.pid
    for method, argument, kind, message in [
        (common.echo, [threading.Lock()], ValueError, r"argument 0 of echo, a list.*_thread\.lock"),
        (common.echo, Unreadable(), ValueError, "worker cannot unpickle.*not a number"),
        (common.apply, lambda tool: Unreadable(), nnburst.Error, "unpickle a result"),
        (common.apply, raise_with_lock, nnburst.Error, "raised ValueError.*cannot be pickled"),
    ]:
        with pytest.raises(kind, match=message):
            call(method, argument)
        assert common.pid == pid


def test_calls_of_all_threads_and_tasks_run_one_at_a_time(share):
    tool = share()

    async def from_tasks():
        return await asyncio.gather(*(tool.add.run_async() for _ in range(200)))

    with ThreadPoolExecutor(8) as threads:
        others = [threads.submit(tool.add) for _ in range(800)]
        counts = [*asyncio.run(from_tasks()), *(other.result() for other in others)]
    assert sorted(counts) == list(range(1, 1001))


def test_coroutines_are_awaited(common):
    async def main():
        ticks = [tick async for tick in common.ticks(3)]
        return await common.later("x"), await common.__call__.run_async(4), ticks

    assert asyncio.run(main()) == ("x", 8, [0, 1, 2])


def test_forked_and_pickled_proxies_reach_the_same_object(driver):
    script = """
        import multiprocessing, operator, pickle
        from tests.support.objects import Tool
        tool = nnburst.share(Tool, args=["forks"], address=sys.argv[1], stateful=True)
        stream = tool.numbers(9)
        tool.add()
        if not (child := os.fork()):
            tool.add()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(tool.add)
            pool.apply(operator.methodcaller("add"), [tool])
        print(pickle.loads(pickle.dumps(tool)).add(), next(stream))
    """
    assert run_client(script, driver.address) == "5 0\n"


def test_pickle_holds_no_variables_of_the_environment(share, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "top secret")
    tool = share()
    assert tool.apply(lambda _: os.environ["A_TOKEN"]) == "top secret"
    assert b"top secret" not in pickle.dumps(tool)


def test_stream_runs_only_as_far_as_it_is_read(share):
    tool = share()
    stream = tool.numbers(10**9)
    assert (next(stream), next(stream), stream.send("back"), tool.log) == (0, 1, "back", [0, 1])
    with pytest.raises(KeyError):
        stream.throw(KeyError())
    assert list(stream) == [] and tool.log == [0, 1, "closed"]

    def delegating():
        yield (yield from tool.numbers(2))

    assert list(delegating()) == [0, 1, "done"]
    assert list(tool.apply(lambda _: map(abs, [-1, -2]))) == [1, 2]


def test_stream_stops_when_its_caller_does(share, driver):
    tool = share(name="streams")
    for _ in tool.numbers(99):
        break
    assert tool.log == [0, "closed"]
    next(stream := tool.numbers(99))
    stream.close()
    assert tool.log == [0, "closed"] * 2
    script = """
        tool = nnburst.share("tests.support.objects:Tool", name="streams", address=sys.argv[1])
        print(next(stream := tool.numbers(99)))
        input()
    """
    with client(script, driver.address) as child:
        child.stdout.readline()
        kill(psutil.Process(child.pid))
    # A call that came before the worker knew of the death would have the stream read ahead.
    eventually(lambda: not driver.model("streams")["running"])
    eventually(lambda: tool.log == [0, "closed"] * 3)


def test_what_the_object_prints_is_logged_and_its_threads_may_fail(share, driver):
    def noisy(_):
        print("printed by the object")
        os.system("echo printed by its child")
        (thread := threading.Thread(target=int, args=["a thread's failure"])).start()
        thread.join()

    pid = (tool := share()).pid
    tool.apply(noisy)
    texts = "by the object", "by its child", "a thread's failure"
    eventually(lambda: all(text in driver.log.read_text() for text in texts))
    assert tool.pid == pid


def test_status_counts_its_calls_and_nothing_is_left(share, driver):
    gc.collect()
    before, tool = own_shm_entries(), share(name="counted")
    for n in range(5):
        tool.echo(np.zeros(9**n))
    with pytest.raises(KeyError):
        tool["b"]
    row, worker = driver.model("counted"), driver.worker("counted")
    assert (row["executions"], row["errors"], row["worker_pid"]) == (6, 1, tool.pid)
    nnburst.release(tool)
    eventually(lambda: not worker.is_running() and not driver.model("counted"))
    eventually(lambda: own_shm_entries() <= before)
