"""`share`: crashes and hangs, batches, and replicas."""

import asyncio
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import nnburst
from tests.support.drivers import client, is_gone, kill, suspended
from tests.support.waiting import PATIENCE, eventually, in_thread


@pytest.fixture
def gate(folder, cleanup):
    """Where `Tool.hold` connects."""
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(folder / "gate"))
    listener.listen()
    listener.settimeout(PATIENCE)
    return listener


@contextmanager
def busy(tool, gate):
    answer = in_thread(tool.hold, gate.getsockname())
    with gate.accept()[0]:
        yield answer
    answer.exception()


def test_call_is_retried_once_on_a_new_object(share, folder):
    tool = share()
    tool.add()
    assert tool.crash(folder / "once", times=1) == "survived" and tool.count == 0
    with pytest.raises(nnburst.DeadObjectError, match="twice"):
        tool.crash(folder / "always")
    assert (folder / "always").read_text() == "\n" * 2 and tool.add() == 1


def test_retry_gets_the_arguments_as_they_were_sent(share, folder):
    def spoil(tool, x):
        x += 1
        return tool.crash(folder / "tally", times=1), x.max()

    assert share().apply(spoil, np.zeros(10**6)) == ("survived", 1)


@pytest.mark.parametrize("awaits", [False, True])
def test_stateful_call_is_not_retried_and_each_client_is_told_once(share, folder, awaits):
    first, second, idle = (share(name=f"state{awaits}", stateful=True) for _ in range(3))
    assert (first.add(), second.add()) == (1, 2)
    with pytest.raises(nnburst.StateLostError):
        tally = folder / "tally"
        asyncio.run(first.crash.run_async(tally)) if awaits else first.crash(tally)
    assert first.add() == 1 and (folder / "tally").read_text() == "\n"
    for count, other in enumerate((second, idle), 2):
        with pytest.raises(nnburst.StateLostError):
            other.add()
        assert other.add() == count


def test_stream_ends_with_its_worker(share):
    next(stream := (tool := share()).numbers(9))
    kill(psutil.Process(tool.pid))
    with pytest.raises(nnburst.StateLostError, match="stream"):
        next(stream)
    assert list(tool.numbers(2)) == [0, 1]


def test_the_objects_children_neither_hide_its_crash_nor_outlive_it(share):
    tool = share()
    child = psutil.Process(tool.apply(lambda _: os.fork() or time.sleep(999)))
    kill(psutil.Process(tool.pid))
    assert tool.add() == 1
    eventually(lambda: is_gone(child))


def test_object_comes_back_with_the_daemon(start_driver, share):
    own = start_driver()
    tools = [share(on=own, name="lasting") for _ in range(2)]
    own.kill()
    own.start()
    assert [tool.add() for tool in tools] == [1, 2]


def test_call_timeout_ends_the_wait_and_a_waiting_call_never_runs(share, gate):
    patient, hasty = share(name="slow"), share(name="slow", call_timeout=0.2)
    eventually(lambda: in_thread(hasty.echo, 1).exception() is None)
    with busy(patient, gate), pytest.raises(nnburst.MissedDeadlineError):
        hasty.add()
    assert (patient.count, hasty.echo("mine")) == (0, "mine")


def test_hang_timeout_replaces_the_worker(start_driver, share):
    tool = share(on=start_driver("--hang-timeout=1"), stateful=True)
    for hang in (
        lambda _: time.sleep(999),
        lambda _: sum(range(10**15)),
    ):  # The second keeps the GIL.
        with pytest.raises(nnburst.StateLostError):
            tool.apply(hang)
        assert tool.add() == 1


def queued(tool, gate, calls):
    """Makes the calls, in order, behind one that keeps the object busy."""

    def posted():
        workspaces = tool.__nnburst_handle__.callers[0]._lender._all
        channels = [one.link.burst._transport for one in workspaces if one.link.burst]
        return sum(c._request_word.read() != c._reply_word.read() for c in channels)

    with busy(tool, gate):
        answers = []
        for count, call in enumerate(calls, 2):
            answers.append(in_thread(call))
            eventually(lambda count=count: posted() == count)
    return [answer.exception() or answer.result() for answer in answers]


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
    assert sorted(tool.batches) == [1, 3, 4, 5]
    assert max(driver.model("batches")["batch_sizes"]) == 3


def test_bad_call_fails_alone_and_a_result_without_rows_is_not_divided(share, gate, driver):
    tool = share(name="apart", batched=["double", "total"])
    first, bad, last = queued(tool, gate, [lambda n=n: tool.double([n]) for n in (1, None, 3)])
    assert (first, type(bad), last) == ([2], TypeError, [6])
    assert queued(tool, gate, [lambda n=n: tool.total([n, n]) for n in (1, 2)]) == [2, 4]
    assert "total gave no result" in driver.model("apart")["unbatched_reason"]


def test_large_batches_from_many_threads(share):
    tool = share(batched=["double"])

    def check(step):
        x = np.full((1 + step % 3, 30_000), step)
        np.testing.assert_array_equal(tool.double(x), 2 * x)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(check, range(150)))


def test_call_goes_to_a_free_replica(share, gate):
    tool, other_client = (share(name="pair", replicas=2) for _ in range(2))

    async def pids():
        return await asyncio.gather(*(tool.apply.run_async(lambda t: t.pid) for _ in range(30)))

    with busy(other_client, gate) as held, ThreadPoolExecutor(4) as threads:
        [free] = {*threads.map(lambda _: tool.pid, range(100)), *asyncio.run(pids())}
        assert list(tool.numbers(3)) == [0, 1, 2]
        with busy(other_client, gate):
            waiting = in_thread(lambda: tool.pid)
        assert waiting.result() == free
    kill(psutil.Process(held.result()))
    assert tool.pid == free
    with busy(tool, gate):
        assert tool.pid not in (free, held.result())


def test_suspended_client_keeps_no_replica(share, gate, driver):
    tool = share(name="stopped", replicas=2)
    script = """
        given = {"name": "stopped", "replicas": 2, "address": sys.argv[1]}
        nnburst.share("tests.support.objects:Tool", **given).hold(sys.argv[2])
    """
    with busy(tool, gate), client(script, driver.address, gate.getsockname()) as child:
        with gate.accept()[0] as peer, suspended(child):
            peer.close()
            assert tool.echo(1) == 1
