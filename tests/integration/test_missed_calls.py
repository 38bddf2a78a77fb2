"""A call that times out or is cancelled costs no other call anything."""

import asyncio
import gc
import random
import time
from contextlib import closing, nullcontext, suppress

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import nnburst
from nnburst import hal
from tests.support import onnx_models as models
from tests.support.drivers import kill, suspended
from tests.support.needs import need_module
from tests.support.open_inference import infer, tensor
from tests.support.puppet import HOLD, HOLD_UNCANCELLABLY, vector
from tests.support.waiting import PATIENCE, eventually, in_thread
from tests.support.ways import WAYS, caller


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


def is_answered(run, number, timeout):
    with suppress(nnburst.MissedDeadlineError):
        assert run([number], timeout) == number + 1
        return True
    return False


@pytest.mark.parametrize("way", WAYS)
def test_after_a_miss_calls_need_nothing_of_the_daemon(driver, saved, way):
    """Opening a burst goes through the daemon, and takes longer than a short timeout."""
    path = saved(models.add(1))
    with nnburst.load(path, address=driver.address) as model:
        run = caller(way, model, (1,))
        assert run([0]) == 1
        with suspended(driver.worker(path.stem)):
            assert not is_answered(run, 1, 0.001)
        eventually(lambda: driver.model(path.stem)["errors"])
        with suspended(driver.process):
            assert all(is_answered(run, number, PATIENCE) for number in range(100))


@pytest.mark.parametrize("way", WAYS)
def test_loading_opening_and_binding_go_on_past_a_calls_deadline(load, puppet, driver, way):
    slow = puppet(bind_seconds=0.15)
    run = caller(way, load(slow.path))

    def answers():
        with suppress(nnburst.MissedDeadlineError):
            return run(vector(1), 0.05)[0] == 2

    eventually(answers)
    kill(driver.worker(slow.name))
    eventually(answers)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["run", "bound run", "start and wait"])
def test_nine_in_ten_calls_of_a_millisecond_are_answered_after_a_miss(driver, saved, way):
    path = saved(models.add(1))
    with nnburst.load(path, address=driver.address) as model:
        run = caller(way, model, (1,))
        run([0])

        def most_are_answered():
            with suspended(driver.worker(path.stem)):
                assert not is_answered(run, 1, 0.001)
            return sum(is_answered(run, number, 0.001) for number in range(1000)) > 900

        eventually(most_are_answered)  # Other tests may be using the cores.


def test_a_miss_over_open_inference_keeps_its_burst(start_driver, puppet):
    slow = puppet(bind_seconds=0.15)
    own = start_driver(slow.path)
    with closing(triton.InferenceServerClient(own.address)) as client:

        def answers():
            with suppress(InferenceServerException):
                return infer(client, slow.name, vector(1), timeout=50_000)[0] == 2

        eventually(answers)
        with suspended(own.worker(slow.name)):
            assert not any(answers() for _ in range(3))
        eventually(answers)
        eventually(lambda: answers() and own.model(slow.name)["bursts"] == 1)


def test_a_cancellation_that_comes_as_a_run_ends_spares_the_next(load, puppet):
    """The puppet's run ends well when it is cancelled, and its binding must not run again."""
    slow = puppet()
    call = load(slow.path).bind()
    call.run()
    call.inputs["x"] = HOLD

    async def cancel():
        task = asyncio.create_task(call.run_async())
        with await asyncio.to_thread(slow.held) as gate:
            task.cancel()
            assert await asyncio.to_thread(gate.recv, 1) == b""

    asyncio.run(cancel())
    call.inputs["x"] = vector(5)
    call.run()
    assert call.outputs["y"][0] == 6


@pytest.mark.parametrize("rounds", [150, pytest.param(2500, marks=pytest.mark.slow)])
def test_cancelling_at_a_random_moment_fails_no_other_call(start_driver, saved, rounds):
    path, chance = saved(models.looping()), random.Random(0)
    request = service_pb2.ModelInferRequest(model_name=path.stem)
    request.inputs.add(name="n", datatype="INT64").contents.int64_contents.append(400)
    with grpc.insecure_channel(start_driver(path).address) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        seconds = 0.002
        for _ in range(rounds):
            first = call.future(request)
            time.sleep(chance.uniform(0, min(seconds, 0.005)))
            first.cancel()
            began = time.monotonic()
            assert np.frombuffer(call(request).raw_output_contents[0], np.int64) == 400
            seconds = time.monotonic() - began


@pytest.mark.parametrize("stops_worker", [False, True], ids=["running", "stopped"])
def test_cancelled_tasks_leave_at_most_sixteen_bursts(
    load, puppet, driver, without_gc, stops_worker
):
    slow = puppet(run_seconds=0.002)
    model = load(slow.path)
    model.run(vector(0))

    async def cancel_each():
        for number in range(200):
            task = asyncio.create_task(model.run_async(vector(number)))
            await asyncio.sleep(number % 3 * 0.001)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    with suspended(driver.worker(slow.name)) if stops_worker else nullcontext():
        asyncio.run(cancel_each())
    assert driver.model(slow.name)["bursts"] <= 16
    assert asyncio.run(model.run_async(vector(7)))["y"][0] == 8
    eventually(lambda: model.run(vector(7)) and driver.model(slow.name)["bursts"] == 1)


@pytest.mark.parametrize("way", WAYS)
def test_the_next_input_never_reaches_the_state_through_a_missed_call(load, puppet, way):
    summing = puppet(sums=True)
    run = caller(way, load(summing.path))
    assert run(vector(0, 1))[1] == 1
    second = in_thread(run, vector(HOLD_UNCANCELLABLY[0], 10), 0.3)
    with summing.held():
        assert isinstance(second.exception(), nnburst.MissedDeadlineError)
        with pytest.raises(nnburst.MissedDeadlineError):
            run(vector(0, 100), 0.05)
    assert run(vector(0, 100))[1] == 111


def test_a_cancelled_call_that_has_not_started_never_does(driver, puppet):
    summing = puppet(sums=True)
    with nnburst.load(summing.path, address=driver.address) as model:
        call = model.bind()
        call.run()

        async def cancel():
            task = asyncio.create_task(call.run_async())
            await asyncio.sleep(0)
            task.cancel()

        worker = driver.worker(summing.name)
        with suspended(driver.process):
            with suspended(worker):
                asyncio.run(cancel())
                call.inputs["x"] = vector(0, 100)
            call.run()
        assert call.outputs["y"][1] == 100


def test_a_sequence_whose_step_misses_its_timeout(start_driver, puppet):
    summing = puppet(sums=True)
    with closing(triton.InferenceServerClient(start_driver(summing.path).address)) as client:

        def step(x, **keywords):
            return infer(client, summing.name, x, sequence_id=1, **keywords)[1]

        assert step(vector(0, 1), sequence_start=True) == 1
        second = in_thread(step, vector(HOLD_UNCANCELLABLY[0], 10), timeout=300_000)
        with summing.held():
            assert "DEADLINE_EXCEEDED" in str(second.exception())
            with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
                step(vector(0, 100), timeout=50_000)
        assert step(vector(0, 100), sequence_end=True) == 111


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning")
def test_a_sequence_on_a_slow_pytorch_model(start_driver, folder):
    torch = need_module("torch")

    class SlowSum(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.zeros(1))

        def forward(self, x):
            work = torch.zeros(1500, 1500)
            for _ in range(8):
                work = work @ work
            self.total.add_(x + work[0, 0])
            return self.total * 1

    torch.export.save(torch.export.export(SlowSum(), (torch.ones(1),)), folder / "sum.pt2")
    with closing(triton.InferenceServerClient(start_driver(folder / "sum.pt2").address)) as client:

        def step(x, **keywords):
            inputs = [tensor("x", np.float32([x]))]
            return client.infer("sum", inputs, sequence_id=1, **keywords).as_numpy("output")

        step(1, sequence_start=True)
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            step(10, timeout=20_000)
        assert step(100) in (111, 101)


def test_a_late_answer_does_not_overwrite_a_later_one_in_a_region(start_driver, puppet):
    slow, memory = puppet(), hal.Memory(16)
    with closing(triton.InferenceServerClient(start_driver(slow.path).address)) as client:
        client.register_system_shared_memory("out", memory.name, 16)
        output = triton.InferRequestedOutput("y")
        output.set_shared_memory("out", 16)

        def run(x, **keywords):
            client.infer(slow.name, [tensor("x", x)], outputs=[output], **keywords)

        run(vector(1))
        late = in_thread(run, HOLD_UNCANCELLABLY, timeout=300_000)
        with slow.held():
            assert "DEADLINE_EXCEEDED" in str(late.exception())
            with pytest.raises(InferenceServerException, match="still writing"):
                run(vector(7), timeout=50_000)
        run(vector(7))
        assert memory.array(4, "float32").tolist() == [8, 1, 1, 1]


def test_closed_and_busy_have_errors_of_their_own(load, connect, puppet):
    slow = puppet()
    model = load(slow.path)
    call = model.bind()
    call.inputs["x"] = HOLD
    call.start()
    with slow.held():
        for again in call.run, call.start, lambda: asyncio.run(call.run_async()):
            with pytest.raises(nnburst.BusyError):
                again()
    call.wait()
    prepared = (connection := connect()).device().prepare_model(slow.path)
    burst, memory = prepared.configure_execution_burst(), hal.Memory(16)
    request = hal.Request([HOLD], [vector(0), None])
    running = in_thread(burst.execute, request)
    with slow.held(), pytest.raises(nnburst.BusyError):
        burst.execute(request)
    running.result()
    for closed, use in [
        (call, call.run),
        (model, lambda: model.run(vector(1))),
        (memory, lambda: memory.buf),
        (burst, lambda: burst.execute(request)),
        (prepared, prepared.configure_execution_burst),
        (connection, connection.device),
    ]:
        closed.close()
        with pytest.raises(nnburst.ClosedError, match="closed"):
            use()
    assert issubclass(nnburst.BusyError, nnburst.GeneralFailureError)
    assert issubclass(nnburst.ClosedError, nnburst.GeneralFailureError)
