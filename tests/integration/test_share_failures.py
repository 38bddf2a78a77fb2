"""`share`: hangs, timeouts and replicas."""

import asyncio
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

import nnburst
from nnburst._calls.replica_choice import ReplicaChoice
from nnburst_shared.objects.occupancy import QUEUE, Occupancy
from tests.support.drivers import client, kill, run_client, suspended
from tests.support.gates import busy
from tests.support.objects import Tool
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


@pytest.mark.parametrize("stop", [signal.SIGSTOP, signal.SIGINT], ids=["stopped", "Ctrl-C"])
def test_a_client_that_stops_waiting_for_a_replica_slows_nobody(share, gate, driver, stop):
    tool = share(name=(name := f"queue{stop}"), replicas=2)
    script = """
        given = {"name": sys.argv[2], "replicas": 2, "address": sys.argv[1]}
        try:
            nnburst.share("tests.support.objects:Tool", **given).add()
        except KeyboardInterrupt as kept:
            print(flush=True)
            input()
    """
    pages = [caller.shared.page for caller in tool.__nnburst_target__.handle.callers]
    with ExitStack() as stack:
        with busy(tool, gate), busy(tool, gate):
            child = stack.enter_context(client(script, driver.address, name))
            locks = stack.enter_context(closing(Occupancy(pages[1].name)))
            eventually(lambda: locks.is_taken(QUEUE, 1 << 61))
            if stop == signal.SIGSTOP:
                stack.enter_context(suspended(child))
            else:
                child.send_signal(stop)
                child.stdout.readline()
        assert tool.echo(1) == 1
        # From now on, no call needs to pause.
        with closing(ReplicaChoice(tool.__nnburst_target__.handle._replicas)) as choice:
            assert next(choice.pauses(None, False), None) is None


def test_without_waiting_the_first_use_waits(share, gate):
    def slowly(path, fails):
        Tool().hold(path)
        return 1 / 0 if fails else Tool()

    tool = share(slowly, args=[gate.getsockname(), False], wait=False)
    with gate.accept()[0]:  # The building has begun by itself.
        copy, length = pickle.loads(pickle.dumps(tool)), in_thread(len, tool)
        assert "slowly" in repr(tool) and not length.done()
    assert (length.result(), tool(2), copy.add(), tool.count) == (0, 4, 1, 1)
    with pytest.raises(TypeError, match="item assignment"):
        share(wait=False)[0] = 1
    broken = share(slowly, args=[gate.getsockname(), True], wait=False)
    gate.accept()[0].close()
    with pytest.raises(nnburst.InvalidArgumentError, match="ZeroDivisionError"):
        broken.add()


TASKS = """
import os, nnburst

class Model:
    def predict(self):
        return os.getpid()
    def by_proxy(self):
        return model.predict()

model = nnburst.share(Model, address=os.environ["ADDRESS"])
"""


def test_a_module_may_share_its_own_class(driver, folder, monkeypatch):
    (folder / "tasks.py").write_text(TASKS)
    (folder / "eager.py").write_text(TASKS + "model.predict()")
    monkeypatch.setenv("ADDRESS", driver.address)
    script = """
        sys.path.insert(0, sys.argv[1])
        from tasks import model
        for use in model.by_proxy, lambda: __import__("eager"):
            try:
                use()
            except nnburst.InvalidArgumentError as error:
                print(str(error).splitlines()[0])
        print(model.predict() != os.getpid())
    """
    itself, at_import, last = run_client(script, folder).splitlines()
    assert "a proxy of itself" in itself and "while its own worker imports" in at_import
    assert last == "True"
