"""Without `--hang-timeout`, only work that nobody waits for is ended.

The driver's 120 s are 1 s here. Each test has many calls wait side by side, so it waits only once.
"""

import asyncio
import ctypes
import json
import os
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

import nnburst
from nnburst import hal
from tests.support import onnx_models as models
from tests.support.drivers import SEARCH_PATH, Driver, client, is_gone, suspended
from tests.support.gates import busy, posted_calls
from tests.support.graphs import floats
from tests.support.objects import Tool
from tests.support.open_inference import infer
from tests.support.puppet import FREEZE, HOLD, HOLD_UNCANCELLABLY, vector
from tests.support.slow_objects import Slow, keep_the_gil
from tests.support.waiting import PATIENCE, eventually, in_thread

pytestmark = pytest.mark.slow

LONG = 3.5
"""More than the limit, the grace, and the ticks that the daemon needs to notice both."""
TRANSPORTS = "channel", "grpc"


def with_short_default(folder):
    """The prefix for a driver's command."""
    patch = "from nnburst_shared.contract import defaults\ndefaults.HANG_SECONDS = 1.0\n"
    Path(folder, "sitecustomize.py").write_text(patch)
    return "env", f"PYTHONPATH={folder}{os.pathsep}{SEARCH_PATH}"


@pytest.fixture(scope="module")
def driver():
    with (
        tempfile.TemporaryDirectory() as folder,
        Driver(folder, "--http=127.0.0.1:0", prefix=with_short_default(folder)) as shared,
    ):
        yield shared


@pytest.fixture
def load(driver, cleanup):
    def load(path, **keywords):
        return cleanup.enter_context(nnburst.load(path, address=driver.address, **keywords))

    return load


@pytest.fixture
def published(driver, puppet, cleanup):
    def make():
        nnburst.publish((slow := puppet()).name, slow.path, address=driver.address)
        cleanup.callback(nnburst.unpublish, slow.name, address=driver.address)
        return slow

    return make


@pytest.fixture
def oip(driver, cleanup):
    return cleanup.enter_context(closing(triton.InferenceServerClient(driver.address)))


def side_by_side(*cases, seconds=0):
    """Runs each generator up to its `yield`, and then each to its end."""
    with ExitStack() as stack:
        for case in cases:
            stack.enter_context(contextmanager(lambda case=case: case)())
        time.sleep(seconds)  # That nothing happens meanwhile is what is tested.


def post(driver, name, x):
    connection = HTTPConnection(driver.status()["http"], timeout=PATIENCE)
    tensor = {"name": "x", "shape": [4], "datatype": "FP32", "data": x.tolist()}
    connection.request("POST", f"/v2/models/{name}/infer", json.dumps({"inputs": [tensor]}))
    return closing(connection)


def over_http(driver, name, x):
    with post(driver, name, x) as connection:
        return json.load(connection.getresponse())["outputs"][0]["data"]


def fenced(prepared, x, deadline=None):
    floats(memory := hal.Memory(32))[:4] = x
    request = hal.Request([hal.Argument(0, 0, 16)], [hal.Argument(0, 16, 16), None], [memory])
    prepared.execute_fenced(request, deadline=deadline).wait(deadline)
    return floats(memory)[4:]


def cancel_once_held(start, accept):
    """Returns the connection of the call that goes on without its caller."""

    async def cancel():
        task = asyncio.ensure_future(start())
        peer = await asyncio.to_thread(accept)
        task.cancel()
        return peer

    return asyncio.run(cancel())


WAYS_TO_HOLD = [
    (lambda tool, path: tool.hold(path), 1),
    (lambda tool, path: tool.hold(path), 2),
    (lambda tool, path: asyncio.run(tool.hold_async(path)), 1),
    (lambda tool, path: list(tool.hold_stream(path))[1], 1),
    (lambda tool, path: list(tool.hold_stream(path))[1], 2),
    (lambda tool, path: list(tool.hold_async_stream(path))[1], 1),
]


def test_a_wanted_call_on_tensors_runs_once(driver, load, puppet, published, saved, oip, cleanup):
    def held(slow, run):
        answer = in_thread(run, HOLD)
        with slow.held():
            yield
        assert answer.result(PATIENCE)[0] == HOLD[0] + 1
        assert (run(vector(1))[0], slow.loads) == (2, 1)

    def by(transport, **keywords):
        model = load((slow := puppet()).path, transport=transport)
        return held(slow, lambda x: model.run(x, **keywords)["y"])

    def in_the_native_loop():
        call = load(path := saved(models.looping())).bind()
        worker = driver.worker(path.stem)
        for _ in range(5):
            call.run()
        call.inputs["n"] = 10**12
        answer = in_thread(call.run, timeout=LONG)
        yield
        assert isinstance(answer.exception(PATIENCE), nnburst.MissedDeadlineError)
        call.inputs["n"] = 3
        call.run()
        assert (call.outputs["total"], driver.worker(path.stem)) == (3, worker)

    device = cleanup.enter_context(hal.connect(driver.address)).device()
    side_by_side(
        *map(by, TRANSPORTS),
        *(by(transport, timeout=600) for transport in TRANSPORTS),
        held(slow := published(), partial(infer, oip, slow.name)),
        held(slow := published(), partial(over_http, driver, slow.name)),
        held(slow := puppet(), partial(fenced, device.prepare_model(slow.path))),
        in_the_native_loop(),
        seconds=LONG,
    )


def test_a_wanted_call_on_an_object_runs_once(share, gate):
    path = gate.getsockname()

    def held(hold, concurrency):
        tool = share(Slow, args=[id(hold)], concurrency=concurrency, call_timeout=600)
        next(tool.numbers(2))  # A stream that was dropped earlier must not count against the call.
        for _ in range(5):  # From then on the native loop takes the calls.
            pid = tool.pid
        answer = in_thread(hold, tool, path)
        with gate.accept()[0]:
            yield
        assert (answer.result(PATIENCE), tool.pid) == (pid, pid)

    def beside_one_that_was_given_up():
        tool = share(Slow, name="beside", concurrency=2)
        with busy(tool, gate) as answer:
            with cancel_once_held(partial(tool.hold.run_async, path), gate.accept)[0]:
                yield
        assert answer.result() == tool.pid

    def in_a_batch():
        tool = share(Slow, name="batch", batched=["hold_rows"])
        for rows in [0], [0, 0], [0, 0, 0]:
            tool.hold_rows(rows, path)
        with busy(tool, gate) as before:
            answers = [in_thread(tool.hold_rows, [row], path) for row in (1, 2)]
            eventually(lambda: posted_calls(tool) == 3)
        with gate.accept()[0]:
            yield
        assert [answer.result(PATIENCE) for answer in answers] == [[2], [3]]
        assert tool.pid == before.result()

    def read_ahead_for_one_in_line():
        tool = share(Slow, name="ahead")
        next(stream := tool.hold_stream(path))
        in_line = in_thread(lambda: tool.pid)
        with gate.accept()[0]:
            yield
        assert list(stream) == [in_line.result(PATIENCE)]

    def with_the_gil():
        tool = share(Slow, name="spinning")
        pid, answer = tool.pid, in_thread(tool.spin, LONG)
        yield
        assert (answer.result(PATIENCE), tool.pid) == (pid, pid)

    side_by_side(
        *(held(*way) for way in WAYS_TO_HOLD),
        beside_one_that_was_given_up(),
        in_a_batch(),
        read_ahead_for_one_in_line(),
        with_the_gil(),
        seconds=LONG,
    )


def test_a_wanted_load_runs_once(load, puppet, share, gate):
    def of_a_model():
        loading = in_thread(load, (slow := puppet(on_prepare="hold")).path)
        with slow.held():
            yield
        assert (loading.result(PATIENCE).run(vector(1))["y"][0], slow.loads) == (2, 1)

    def of_an_object(seconds):
        def build(path):
            Tool().hold(path)
            keep_the_gil(seconds)
            return Tool()

        building = in_thread(share, build, args=[gate.getsockname()])
        with gate.accept()[0] as peer:
            if seconds:
                peer.close()
            yield
        assert building.result(PATIENCE).add() == 1

    side_by_side(of_a_model(), of_an_object(0), of_an_object(LONG), seconds=LONG)


def test_a_call_on_tensors_that_nobody_waits_for_is_ended(
    driver, load, puppet, published, oip, cleanup
):
    def left(slow, leave):
        model, worker = load(slow.path), driver.worker(slow.name)
        with leave(slow) as gate:
            yield
            assert gate.recv(1) == b""
        eventually(lambda: is_gone(worker))
        assert model.run(vector(1))["y"][0] == 2
        assert "nobody waited" in driver.model(slow.name)["reason"]

    def timed_out(slow, transport):
        (model := load(slow.path, transport=transport)).run(vector(1))
        with pytest.raises(nnburst.MissedDeadlineError):
            model.run(HOLD_UNCANCELLABLY, timeout=0.3)
        return slow.held()

    def cancelled(slow, transport):
        model = load(slow.path, transport=transport)
        return cancel_once_held(partial(model.run_async, HOLD_UNCANCELLABLY), slow.held)

    def died(slow, transport):
        script = """
            from tests.support.puppet import HOLD_UNCANCELLABLY as x
            nnburst.load(sys.argv[1], address=sys.argv[2], transport=sys.argv[3]).run(x)
        """
        with client(script, slow.path, driver.address, transport):
            return slow.held()

    def hung_up(slow):
        with post(driver, slow.name, HOLD_UNCANCELLABLY):
            return slow.held()

    def timed_out_in_the_protocol(slow):
        infer(oip, slow.name, vector(1))
        with pytest.raises(InferenceServerException):
            infer(oip, slow.name, HOLD_UNCANCELLABLY, client_timeout=0.3)
        return slow.held()

    def missed_its_fence(slow):
        device = cleanup.enter_context(hal.connect(driver.address)).device()
        fenced(prepared := device.prepare_model(slow.path), vector(1))
        with pytest.raises(nnburst.MissedDeadlineError):
            fenced(prepared, HOLD_UNCANCELLABLY, hal.deadline_after(0.3))
        return slow.held()

    side_by_side(
        *(
            left(puppet(), partial(leave, transport=transport))
            for leave in (died, timed_out, cancelled)
            for transport in TRANSPORTS
        ),
        left(puppet(), missed_its_fence),
        left(published(), hung_up),
        left(published(), timed_out_in_the_protocol),
    )


def test_a_call_on_an_object_that_nobody_waits_for_is_ended(share, gate):
    def timed_out(hold, concurrency):
        given = {"args": [id(hold)], "concurrency": concurrency, "stateful": False}
        tool, hasty = share(Slow, **given), share(Slow, **given, call_timeout=0.5)
        worker, answer = psutil.Process(hasty.pid), in_thread(hold, hasty, gate.getsockname())
        with gate.accept()[0]:
            yield
            assert isinstance(answer.exception(PATIENCE), nnburst.MissedDeadlineError)
            eventually(lambda: is_gone(worker))
        assert tool.add() == 1

    def cancelled_with_the_gil():
        tool = share(Slow, name="cancelled", stateful=False)
        pid = tool.pid
        spin = partial(tool.spin.run_async, 999, gate.getsockname())
        cancel_once_held(spin, gate.accept)[0].close()
        in_line = in_thread(lambda: tool.pid)  # It does not keep the stuck call alive.
        yield
        assert in_line.result(PATIENCE) != pid

    def dropped(method, leave):
        tool = share(Slow, name=method, stateful=False)
        pid, stream = tool.pid, getattr(tool, method)(gate.getsockname())
        next(stream)
        peer = leave and leave(stream)
        del stream
        with (peer or gate.accept())[0]:
            in_line = in_thread(lambda: tool.pid)
            yield
            assert in_line.result(PATIENCE) != pid

    def dropped_on_a_thread():
        tool = share(Slow, name="on a thread", concurrency=2, stateful=False)
        worker = psutil.Process(tool.pid)
        next(tool.hold_at_close(gate.getsockname()))
        with gate.accept()[0]:
            yield
            eventually(lambda: is_gone(worker))
        assert tool.add() == 1

    side_by_side(
        *(timed_out(*way) for way in WAYS_TO_HOLD),
        dropped_on_a_thread(),
        cancelled_with_the_gil(),
        dropped("hold_at_close", None),
        dropped(
            "hold_async_stream", lambda stream: cancel_once_held(stream.__anext__, gate.accept)
        ),
    )


def test_a_silent_worker_that_does_no_work_is_replaced_under_its_caller(
    driver, load, puppet, share
):
    def deadlock(_):
        for _ in range(20):  # Each will wait for the GIL, which costs a little CPU time.
            in_thread(time.sleep, 0.1)
        ctypes.PyDLL(None).sleep(999)

    deadlocked = in_thread((tool := share()).apply, deadlock)
    frozen, stopped = load(puppet().path), load((slow := puppet()).path)
    answer = in_thread(frozen.run, FREEZE)
    with suspended(driver.worker(slow.name)):
        assert stopped.run(vector(1))["y"][0] == 2
    assert isinstance(answer.exception(PATIENCE), nnburst.DeadObjectError)
    assert isinstance(deadlocked.exception(PATIENCE), nnburst.StateLostError)
    assert (frozen.run(vector(1))["y"][0], tool.add()) == (2, 1)


def test_a_given_limit_is_hard_even_if_it_is_the_default(start_driver, folder, share, gate):
    own = start_driver("--hang-timeout=1", prefix=with_short_default(folder))
    tool = share(on=own, call_timeout=600)
    with busy(tool, gate) as answer:
        assert isinstance(answer.exception(PATIENCE), nnburst.StateLostError)
    assert tool.add() == 1


def test_a_wanted_call_does_not_keep_the_driver_from_stopping(start_driver, folder, share, gate):
    own = start_driver(prefix=with_short_default(folder))
    with busy(share(on=own), gate) as answer:
        assert own.stop() == 0
        assert isinstance(answer.exception(PATIENCE), nnburst.Error)
    assert "Traceback" not in own.log.read_text()
