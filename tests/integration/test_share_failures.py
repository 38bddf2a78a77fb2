"""`share`: hangs, timeouts and replicas."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import nnburst
from tests.support.drivers import client, kill, suspended
from tests.support.gates import busy
from tests.support.waiting import eventually, in_thread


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


def test_call_goes_to_a_free_replica(share, gate):
    tool, other_client = (share(name="pair", replicas=2, stateful=False) for _ in range(2))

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
