"""`run_async`, and `start` with `wait`."""

import asyncio
import threading

import numpy as np
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import kill, suspended
from tests.support.puppet import CRASH, FAIL, HOLD, HOLD_UNCANCELLABLY, vector


@pytest.fixture(params=["model", "bound"])
def runner(request):
    """Makes an async function from x to y[0], in either of the two ways."""

    def make(model):
        call = model.bind()

        async def copying(x, **keywords):
            return (await model.run_async(x, **keywords))["y"][0]

        async def bound(x, **keywords):
            call.inputs["x"] = x
            await call.run_async(**keywords)
            return call.outputs["y"][0]

        return copying if request.param == "model" else bound

    return make


def test_a_thousand_tasks_get_their_own_answers_from_few_bursts(load, driver, saved):
    path = saved(models.add(1))
    model = load(path)

    async def main():
        results = await asyncio.gather(*(model.run_async([n] * (1 + n % 3)) for n in range(1000)))
        return [result["y"].tolist() for result in results]

    for _ in range(2):  # A model outlives a loop.
        assert asyncio.run(main()) == [[n + 1] * (1 + n % 3) for n in range(1000)]
    assert driver.model(path.stem)["bursts"] <= 16


def test_no_thread_waits_on_the_channel_and_the_loop_goes_on(load, puppet, runner, transport):
    slow = puppet()
    run = runner(load(slow.path))

    async def main():
        await run(vector(1))
        task = asyncio.create_task(run(HOLD))
        with await asyncio.to_thread(slow.held):
            assert not task.done()
            waiting = [thread for thread in threading.enumerate() if thread.name == "nnburst"]
            assert bool(waiting) == (transport == "grpc")
        assert await task == HOLD[0] + 1

    asyncio.run(main())


def test_quick_calls_do_not_starve_the_loop(load, runner):
    run = runner(load(models.relu([4])))

    async def main():
        other = asyncio.create_task(asyncio.sleep(0.01))
        while not other.done():
            assert await run(vector(2)) == 2

    asyncio.run(main())


@pytest.mark.parametrize("held", [HOLD, HOLD_UNCANCELLABLY], ids=["ends", "goes on"])
def test_cancelling_cancels_the_run_and_no_later_call_gets_its_answer(load, puppet, runner, held):
    slow = puppet()
    run = runner(load(slow.path))

    async def main():
        task = asyncio.create_task(run(held))
        with await asyncio.to_thread(slow.held) as gate:
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            if held is HOLD:
                assert await asyncio.to_thread(gate.recv, 1) == b""
            following = asyncio.create_task(run(vector(7)))
            await asyncio.sleep(0)
        assert await following == 8

    asyncio.run(main())


def test_timeouts_errors_and_crashes(load, puppet, runner, driver):
    slow = puppet()
    run = runner(load(slow.path))

    async def main():
        assert await run(vector(1)) == 2
        with suspended(driver.worker(slow.name)), pytest.raises(nnburst.MissedDeadlineError):
            await run(vector(2), timeout=0.05)
        with pytest.raises(nnburst.GeneralFailureError, match="told to fail"):
            await run(FAIL)
        kill(driver.worker(slow.name))
        assert await run(vector(3)) == 4
        with pytest.raises(nnburst.DeadObjectError, match="twice"):
            await run(CRASH)
        assert await run(vector(4)) == 5

    asyncio.run(main())


def test_a_timeout_counts_the_wait_behind_other_tasks(load, puppet, driver):
    slow = puppet()
    model = load(slow.path)

    async def main():
        with suspended(driver.worker(slow.name)):
            ahead = [asyncio.create_task(model.run_async(vector(n))) for n in range(20)]
            await asyncio.sleep(0)
            with pytest.raises(nnburst.MissedDeadlineError):
                await model.run_async(vector(0), timeout=0.05)
        return [result["y"][0] for result in await asyncio.gather(*ahead)]

    assert asyncio.run(main()) == list(range(1, 21))


def test_outputs_grow_and_closing_ends_a_wait(load, puppet):
    counting, slow = load(models.counting()), puppet()
    model = load(slow.path)

    async def main():
        for n in 3, 100_000, 5:
            np.testing.assert_array_equal((await counting.run_async(n))["range"], np.arange(n))
        task = asyncio.create_task(model.run_async(HOLD))
        with await asyncio.to_thread(slow.held):
            model.close()
            with pytest.raises(nnburst.GeneralFailureError, match="closed"):
                await task

    asyncio.run(main())


def test_a_started_run_outlives_its_worker_and_keeps_its_own_timeout(load, puppet, driver):
    slow = puppet()
    with load(slow.path).bind() as call:
        call.inputs["x"] = HOLD
        call.start(timeout=0.3)
        with slow.held(), pytest.raises(nnburst.MissedDeadlineError, match="deadline"):
            call.wait()
        call.inputs["x"] = vector(1)
        with suspended(worker := driver.worker(slow.name)):
            kill(worker)
        call.start()
        call.wait()
        assert call.outputs["y"][0] == 2
