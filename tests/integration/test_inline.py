"""NNBURST_INLINE=1. The tests that take `anywhere` also run against a worker."""

import asyncio
import copy
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import nnburst
from tests.support import objects
from tests.support.drivers import client, run_client
from tests.support.gates import busy
from tests.support.objects import PickyError, Talker, Tool
from tests.support.waiting import eventually, in_thread


@pytest.fixture
def inline(monkeypatch, folder):
    monkeypatch.setenv("NNBURST_INLINE", "1")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    monkeypatch.delenv("NNBURST_ADDRESS", raising=False)
    yield
    assert not list(folder.glob("nnburst-*/*"))


@pytest.fixture(params=["inline", "worker"])
def anywhere(request, share):
    if request.param == "inline":
        request.getfixturevalue("inline")
    return share


def test_the_proxy_its_values_and_its_parts(anywhere):
    tool = anywhere()
    assert isinstance(tool, nnburst.SharedObject) and "echo" in dir(tool)
    assert (tool(2), tool.add(3), len(tool), tool["a"], tool.limit) == (4, 3, 3, 1, 7)
    tool.keep(given := {"x": np.zeros(1000)})
    given["x"][0] = tool.kept["x"][1] = 1
    assert not tool.kept["x"].any()
    seen = []
    tool.apply(lambda _: seen.append(1))
    (frame := nnburst.empty(4))[...] = 0
    tool.apply(lambda _, array: array.fill(2), frame)
    assert (seen, frame[0]) == ([], 2)
    tool.label = "new"
    assert tool.label == "new" and tool.apply(lambda own: own) is tool
    assert tool.apply(lambda own, given: own is given, tool)
    assert tool.database.execute("select 2").fetchone() == (2,) and tool.lock is tool.lock
    with tool.lock:
        assert tool.apply(lambda own, lock: lock is own.lock and lock.locked(), tool.lock)
    with pytest.raises(PickyError, match="1: no"):
        tool.throw(PickyError(1, reason="no"))
    with pytest.raises(nnburst.InvalidArgumentError, match=r"of echo.* cannot be pickled"):
        tool.echo(threading.Lock())
    with pytest.raises(TypeError, match="pickle"):
        copy.deepcopy(tool)
    assert not hasattr(tool, "missing")


def test_streams_and_coroutines(anywhere):
    async def build():
        (tool := Tool()).loop = asyncio.get_running_loop()
        return tool

    async def is_at_home(tool):
        return tool.loop is asyncio.get_running_loop()

    async def use():
        await asyncio.gather(*map(tool.note.run_async, range(20)))
        assert tool.log == list(range(20))
        assert await tool.later(1) == 1 and await tool.apply.run_async(is_at_home)
        return [n async for n in tool.ticks(2)] + [n async for n in tool.numbers(2)]

    tool = anywhere(build)
    assert asyncio.run(use()) == [0, 1, 0, 1] and list(tool.ticks(2)) == [0, 1]
    tool.log, stream = [], tool.numbers(5)
    assert (next(stream), stream.send("back"), tool.log) == (0, "back", [0])
    del stream
    assert tool.log == [0, "closed"]
    next(stream := tool.numbers(5))
    with pytest.raises(KeyError):
        stream.throw(KeyError)
    with pytest.raises(StopIteration, match="done"):
        next(tool.numbers(0))


def test_turns(anywhere, gate):
    tool, talker = anywhere(), anywhere(Talker)
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(tool.add, [1] * 200)) == list(range(1, 201))
    assert next(first := talker.talk(0)) == 1
    assert in_thread(lambda: list(talker.talk(10))).result() == [11, 12, 13]
    assert list(first) == [2, 3]
    with busy(two := anywhere(concurrency=2, call_timeout=1), gate), busy(two, gate):
        with pytest.raises(nnburst.MissedDeadlineError):
            two.echo(1)


def test_identity_release_and_pickling(anywhere, name):
    first, second, other = (anywhere(Tool, args=[label]) for label in (name, name, [name]))
    named = anywhere(Tool, name=name)
    assert (first.add(), second.add(), other.add(), named.add(5)) == (1, 2, 1, 5)
    with pickle.loads(pickle.dumps(first)) as again:
        assert again.add() == 3
    nnburst.release(first)
    with pytest.raises(nnburst.ClosedError):
        first.add()
    assert "released" in repr(first) and second.add() == 4
    with pytest.raises(nnburst.InvalidArgumentError, match="concurrency 1, and not 2"):
        anywhere(Tool, name=name, concurrency=2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"concurrency": 0}, "concurrency must be"),
        ({"args": [threading.Lock()]}, "cannot be pickled"),
        ({"args": [1, 2]}, "cannot build.*TypeError"),
        ({"batched": ["missing"]}, "no method"),
        ({"threads": -1}, "threads must be"),
        ({"batched": ["double"], "max_batch": 10**9}, "max_batch must be"),
        ({"keep": -1}, "keep is"),
    ],
)
def test_bad_keywords(anywhere, keywords, message):
    with pytest.raises(nnburst.InvalidArgumentError, match=message):
        anywhere(Tool, **keywords)


def test_an_object_lives_while_it_has_clients_or_is_kept(inline, name):
    with nnburst.share(Tool, name=name) as tool, nnburst.share(name=name) as found:
        assert (tool.pid, tool.add(), found.add()) == (os.getpid(), 1, 2)
    with pytest.raises(nnburst.InvalidArgumentError, match="shares no object"):
        nnburst.share(name=name)
    for count in 1, 2:
        assert nnburst.share(Tool, name=name, keep=60, wait=False).add() == count
    with pytest.raises(nnburst.InvalidArgumentError, match="only one of the 2 replicas"):
        nnburst.share(Tool, replicas=2).label = 1


def test_a_cancelled_call_is_told(inline):
    started, told = mock.Mock(), mock.Mock()

    def work(_):
        started()
        told(eventually(nnburst.cancelled))

    async def cancel():
        task = asyncio.create_task(tool.apply.run_async(work))
        await asyncio.to_thread(eventually, lambda: started.called)
        task.cancel()

    tool = nnburst.share(Tool)
    asyncio.run(cancel())
    eventually(lambda: told.called)


def test_mocks(inline):
    with mock.patch("tests.support.objects.sqlite3") as database:
        tool = nnburst.share("tests.support.objects:Tool", args=[label := mock.Mock()])
    database.connect.assert_called_once_with(":memory:")
    assert tool.query() is database.connect().execute().fetchone() and tool.label is label
    with mock.patch.object(Tool, "echo", return_value=[5]) as echo:
        assert tool.echo([1]) == [5]
    echo.assert_called_once_with([1])
    with mock.patch.object(objects, "Tool") as factory:
        nnburst.share(objects.Tool, args=[1]).predict(2)
    assert factory.mock_calls == [mock.call(1), mock.call().predict(2)]


def test_what_needs_a_worker_is_refused(inline, name, monkeypatch):
    from nnburst._api.inline.sharing import share_inline

    with nnburst.share(Tool, name=name) as tool:
        for message, attempt in {
            r"publish\(factory": lambda: nnburst.publish(name, factory=Tool),
            f"update of '{name}'": lambda: nnburst.update(name, {"a": 1}),
            "unpublish of 'other'": lambda: nnburst.unpublish("other"),
            "python=": lambda: share_inline(Tool, None, {"python": "x"}, 0, True, (None, None)),
        }.items():
            with pytest.raises(nnburst.InvalidArgumentError, match=f"{message}.*NNBURST_INLINE"):
                attempt()
        with pytest.raises(nnburst.InvalidArgumentError, match="proxy of itself"):
            tool.apply(lambda _: nnburst.share(name=name).add())
    monkeypatch.setenv("NNBURST_INLINE", "yes")
    with pytest.raises(nnburst.InvalidArgumentError, match="is 1 or 0"):
        nnburst.share(Tool)


@pytest.mark.parametrize("value", ["", "0"])
def test_off(share, monkeypatch, value):
    monkeypatch.setenv("NNBURST_INLINE", value)
    assert share().pid != os.getpid()


def test_a_script_stops_at_breakpoints(inline):
    script = """
        built = []
        class Model:
            def __init__(self):
                built.append(secret := 6 * 7)
                breakpoint()
            def double(self, x):
                breakpoint()
                return 2 * x
        first, second = nnburst.share(Model), nnburst.share(Model)
        print(second.double(400), built, [m for m in sys.modules if "nnburst_server" in m])
    """
    with client(script) as child:
        output, complaints = child.communicate("p secret + 1\nc\np x + 1\nc\n")
    assert "43\n" in output and "401\n" in output and output.endswith("800 [42] []\n"), complaints


def test_another_process_shares_a_pickled_proxy_anew(inline):
    (tool := nnburst.share(Tool, args=["sent"])).add()
    script = "import pickle; t = pickle.loads(bytes.fromhex(sys.argv[1])); print(t.label, t.count)"
    assert run_client(script, pickle.dumps(tool).hex()) == "sent 0\n"
