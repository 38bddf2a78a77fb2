"""`share`, the rule of loss: what is built again unseen, and what is reported."""

import asyncio
import ctypes
import os
import pickle
import sys
import time

import numpy as np
import psutil
import pytest

import nnburst
from tests.support.drivers import is_gone, kill, run_client
from tests.support.gates import busy
from tests.support.waiting import PATIENCE, eventually, in_thread


def crash(tool):
    kill(psutil.Process(tool.pid))


def is_told_once(proxy):
    with pytest.raises(nnburst.StateLostError):
        proxy.count  # noqa: B018
    return proxy.count == 0


@pytest.mark.parametrize("keywords", [{"stateful": False}, {"batched": ["crash"]}], ids=str)
def test_a_pure_call_is_repeated_once_on_a_new_object(share, folder, keywords):
    tool = share(**keywords)
    assert tool.crash(folder / "once", times=1) == "survived"
    with pytest.raises(nnburst.DeadObjectError, match="twice"):
        tool.crash(folder / "always")
    assert (folder / "always").read_text() == "\n" * 2 and tool.add() == 1


def test_a_repeated_call_gets_the_arguments_as_they_were_sent(share, folder):
    def spoil(tool, x):
        x += 1
        return tool.crash(folder / "tally", times=1), x.max()

    assert share(stateful=False).apply(spoil, np.zeros(10**6)) == ("survived", 1)


@pytest.mark.parametrize("stateful", [None, True])
@pytest.mark.parametrize("awaits", [False, True])
def test_another_call_is_not_repeated_and_each_client_is_told_once(share, folder, awaits, stateful):
    first, second, idle = (share(name=f"{stateful}{awaits}", stateful=stateful) for _ in range(3))
    assert (first.add(), second.add()) == (1, 2)
    with pytest.raises(nnburst.StateLostError, match="during this call"):
        tally = folder / "tally"
        asyncio.run(first.crash.run_async(tally)) if awaits else first.crash(tally)
    assert first.count == 0 and (folder / "tally").read_text() == "\n"
    assert is_told_once(second) and is_told_once(idle)


def test_the_very_first_call_is_not_repeated(share, folder):
    with pytest.raises(nnburst.StateLostError):
        share().crash(folder / "tally", times=1)


def test_all_running_calls_are_told(share, gate):
    tool = share(concurrency=3)
    with busy(tool, gate) as first, busy(tool, gate) as second:
        crash(tool)
    assert {type(first.exception()), type(second.exception())} == {nnburst.StateLostError}
    assert tool.add() == 1


def test_only_a_change_makes_a_loss(share):
    actor, learner = (share(name="policy", batched=["double"]) for _ in range(2))
    for change in learner.add, lambda: setattr(learner, "count", 5):
        assert actor.double([1]) == [2] and str(learner.limit) == "7"
        crash(actor)
        assert (actor.double([1]), learner.count) == ([2], 0)
        change()
        stored = pickle.dumps(actor)
        crash(actor)
        assert is_told_once(actor) and is_told_once(learner) and is_told_once(pickle.loads(stored))


def test_a_loss_is_told_although_the_daemon_died_too(start_driver, share):
    own = start_driver()
    changed = [share(on=own, name="changed") for _ in range(2)]
    pair, unchanged = share(on=own, replicas=2), share(on=own, name="unchanged")
    changed[0].add(), pair.add()
    own.kill()
    own.start()
    assert all(map(is_told_once, changed)) and unchanged.count == 0
    assert eventually(lambda: in_thread(lambda: pair.count).exception())
    assert [pair.count for _ in range(20)] == [0] * 20


def test_a_forked_child_is_told(driver):
    script = """
        tool = nnburst.share("tests.support.objects:Tool", args=["forked"], address=sys.argv[1])
        reading, writing = os.pipe()
        if not (child := os.fork()):
            os.read(reading, 1)
            try:
                tool.count
            except nnburst.StateLostError:
                print("told", tool.count)
            sys.exit()
        try:
            tool.crash()
        except nnburst.StateLostError:
            os.write(writing, b"x")
        os.waitpid(child, 0)
    """
    assert run_client(script, driver.address) == "told 0\n"


def test_only_an_object_with_nothing_to_lose_is_unloaded(start_driver, share):
    own = start_driver("--idle-unload=0.2")
    changed, streaming = share(on=own), share(on=own, stateful=False)
    stream, pid = streaming.numbers(2), changed.pid
    changed.add()
    pure = share(on=own, batched=["double"])
    database, worker = pure.database, psutil.Process(pure.pid)
    pure.double([1])
    eventually(lambda: is_gone(worker))
    assert (pure.double([1]), database.in_transaction) == ([2], False)
    assert (changed.pid, changed.count, list(stream)) == (pid, 1, [0, 1])


def test_stream_ends_with_its_worker(share):
    next(stream := (tool := share(stateful=False)).numbers(9))
    crash(tool)
    with pytest.raises(nnburst.StateLostError, match="stream"):
        next(stream)
    assert list(tool.numbers(2)) == [0, 1]


@pytest.mark.parametrize("awaits", [False, True])
def test_a_result_too_large_for_shared_memory_fails_alone(share, monkeypatch, awaits):
    tool, real = share(), os.fstatvfs

    def call(*args):
        return asyncio.run(tool.apply.run_async(*args)) if awaits else tool.apply(*args)

    def nearly_full(descriptor):
        found = list(real(descriptor))
        found[4] = (1 << 20) // found[1]
        return os.statvfs_result(found)

    monkeypatch.setattr(os, "fstatvfs", nearly_full)
    for count in range(1, 4):
        with pytest.raises(nnburst.ResourceExhaustedError, match="too small"):
            call(lambda _: np.ones(10**6))
        with pytest.raises(nnburst.ResourceExhaustedError, match="too small"):
            call(lambda _, x: 1, np.ones(10**6))
        assert (call(lambda own: own.add()), call(lambda _: np.ones(9000)).sum()) == (count, 9000)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_forked_child_of_the_object_ends_and_answers_nothing(share, concurrency):
    def fork(tool, end):
        if not (child := os.fork()):
            return end()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), tool.add()

    def in_stream(tool, end):
        yield fork(tool, end)

    tool, ends = share(concurrency=concurrency), [lambda: sys.exit(3), int, lambda: 1 / 0]
    assert [tool.apply(fork, end) for end in ends] == [(3, 1), (0, 2), (1, 3)]
    assert list(tool.apply(in_stream, ends[0])) == [(3, 4)]
    assert not psutil.Process(tool.pid).children()


def test_the_objects_children_neither_hide_its_crash_nor_outlive_it(share):
    tool = share(stateful=False)
    child = psutil.Process(tool.apply(lambda _: os.fork() or time.sleep(999)))
    crash(tool)
    assert tool.add() == 1
    eventually(lambda: is_gone(child))


def test_a_child_of_a_factory_a_coroutine_or_a_batched_method_ends_too(share):
    def fork():
        if not (child := os.fork()):
            sys.exit(3)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    class Forking:
        def __init__(self):
            self.code = fork()

        async def later(self):
            return fork()

        def rows(self, rows):
            return [fork() for _ in rows]

    forking = share(Forking, batched=["rows"])
    assert (forking.code, asyncio.run(forking.later()), forking.rows([0])) == (3, 3, [3])


def test_the_objects_children_do_not_hide_the_daemons_death(start_driver, share, gate, cleanup):
    def fork(_, is_in_c=False, leaves_group=False):
        if not (child := ctypes.PyDLL(None).fork() if is_in_c else os.fork()):
            time.sleep(999)
        if leaves_group:
            os.setpgid(child, child)
        return child

    own = start_driver()
    tool = share(on=own, stateful=False)
    children = [psutil.Process(tool.apply(fork, is_in_c)) for is_in_c in (False, True)]
    cleanup.callback(kill, psutil.Process(tool.apply(fork, False, True)))
    with busy(tool, gate) as running:
        own.kill()
        assert isinstance(running.exception(PATIENCE), nnburst.DeadObjectError)
    assert isinstance(in_thread(tool.add).exception(PATIENCE), nnburst.DeadObjectError)
    eventually(lambda: all(map(is_gone, children)))
    own.start()
    assert tool.add() == 1
