"""The C loop: hand-offs, executors, threads that follow the load, and what must end a wait."""

import mmap
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import nnburst
from nnburst import hal
from nnburst_shared.channel import polling
from tests.support import networks, real_models
from tests.support import onnx_models as models
from tests.support.drivers import affinities, client, descriptors, finish, kill
from tests.support.needs import need
from tests.support.waiting import PATIENCE, eventually, in_thread

CORES = sorted(os.sched_getaffinity(0))
CALLER = """
import select
if len(sys.argv) > 4:
    os.sched_setaffinity(0, [int(sys.argv[4])])
model, rows = nnburst.load(sys.argv[1], address=sys.argv[2]), int(sys.argv[3])
x = np.random.default_rng(os.getpid()).normal(size=(rows, 256)).astype(np.float32)
[first], calls = model.run(x).values(), 0
print("calling")
while calls < 100 or not select.select([0], [], [], 0)[0]:
    np.testing.assert_allclose(*model.run(x).values(), first, rtol=1e-4, atol=1e-5)
    calls += 1
print(calls + 1)
"""


@pytest.fixture(autouse=True)
def _built():
    need(polling.is_available(), "the C extensions")


def callers(stack, path, driver, rows=1, cores=(None, None)):
    started = [
        stack.enter_context(
            client(CALLER, path, driver.address, rows, *[core] * (core is not None))
        )
        for core in cores
    ]
    for caller in started:
        assert caller.stdout.readline() == "calling\n"
    return started


def pinned_cores(worker):
    return {mask.pop() for mask in affinities(worker) if len(mask) == 1}


def in_the_loop(model, x):
    """A request's first two calls go through Python."""
    for _ in range(4):
        model.run(x)
    return model


def test_each_caller_is_served_on_its_own_core_and_every_call_is_counted(driver, saved):
    need(len(CORES) > 1, "two cores")
    path = saved(networks.mlp())
    with nnburst.load(path, address=driver.address), ExitStack() as stack:
        running = callers(stack, path, driver, cores=CORES[:2] * 2)
        eventually(lambda: pinned_cores(driver.worker(path.stem)) == set(CORES[:2]))
        calls = sum(int(finish(caller)) for caller in running)
        assert driver.model(path.stem)["executions"] == calls


def test_a_caller_outside_the_workers_cores_is_served_within_them(start_driver, saved):
    need(len(CORES) > 1, "two cores")
    own, path = start_driver("--threads=1"), saved(networks.mlp())
    with nnburst.load(path, address=own.address), ExitStack() as stack:
        for caller in callers(stack, path, own, cores=(CORES[0], CORES[-1])):
            finish(caller)
        assert set().union(*affinities(own.worker(path.stem))) == {CORES[-1]}


def test_a_long_run_is_not_pinned_and_holds_up_no_quick_call(driver, saved):
    need(len(CORES) > 1, "two cores")
    with nnburst.load(saved(models.looping()), address=driver.address, threads=1) as model:
        quick, endless = model.bind(), model.bind()
        for call in (quick, endless) * 4:
            call.inputs["n"] = 3
            call.run()
        endless.inputs["n"] = 2**60
        running = in_thread(endless.run)
        for _ in range(300):
            quick.run(PATIENCE)
        assert quick.outputs["total"] == 3
        endless.close()
        with pytest.raises(nnburst.Error):
            running.result(PATIENCE)


@pytest.mark.parametrize("end", ["deadline", "death", "hang"])
def test_a_run_in_the_loop_can_be_ended_and_the_next_call_works(start_driver, saved, end):
    own, path = start_driver(*["--hang-timeout=2"] * (end == "hang")), saved(models.looping())
    with nnburst.load(path, address=own.address, threads=1) as model:
        in_the_loop(model, np.array(3))
        if end == "death":
            kill(own.worker(path.stem))
        else:
            error = nnburst.MissedDeadlineError if end == "deadline" else nnburst.DeadObjectError
            with pytest.raises(error):
                model.run(np.array(2**60), timeout=0.05 if end == "deadline" else None)
        assert [model.run(np.array(n), timeout=PATIENCE)["total"] for n in range(6)] == [*range(6)]


def test_a_cancelled_run_in_the_loop_does_not_run_again(driver, saved):
    with hal.connect(driver.address) as connection:
        prepared = connection.device().prepare_model(saved(models.looping()), threads=1)
        burst, n, total = prepared.configure_execution_burst(), np.array(3), np.array(0)
        execution = burst.create_reusable_execution(hal.Request([n], [total]))
        for _ in range(5):
            for _ in range(4):
                n[...] = 3
                execution.compute()
            assert total == 3
            n[...], started = 2**60, burst._transport._started[0]
            running = in_thread(execution.compute)
            eventually(lambda started=started: burst._transport._started[0] != started)
            burst.cancel()
            with pytest.raises(nnburst.MissedDeadlineError, match="cancelled"):
                running.result(PATIENCE)


def test_an_engines_error_in_the_loop_has_its_words(driver):
    ends = [models.value("i", [1], "int64")], [models.value("y", [1])]
    gather = models.build([models.node("Gather", ["w", "i"], ["y"])], *ends, w=np.float32([5, 6]))
    with nnburst.load(gather.SerializeToString(), address=driver.address) as model:
        for _ in range(3):
            with pytest.raises(nnburst.InvalidArgumentError, match="out of data bounds"):
                in_the_loop(model, np.array([0])).run(np.array([7]))
            assert model.run(np.array([1]))["y"] == 6


def test_a_scribbled_board_changes_no_answer(start_driver, saved):
    own, path, noise = start_driver(), saved(models.add(1)), random.Random(0)
    with nnburst.load(path, address=own.address) as model:
        worker = own.worker(path.stem)
        file = next(fd for fd, target in descriptors(worker).items() if "nnburst-board" in target)
        with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as board:
            for step in range(12):
                board[:] = noise.randbytes(len(board)) if step % 3 else bytes(len(board))
                for n in range(3):
                    assert model.run(np.float32([step + n]), timeout=PATIENCE)["y"] == step + n + 1
        assert own.worker(path.stem).pid == worker.pid


def test_many_threads_with_priorities_and_crash_retries_get_their_own_answers(driver, saved):
    path = saved(models.add(1, [8]))

    def call_often(thread):
        priority, x, y = hal.Priority(thread % 3), np.zeros(8, np.float32), np.zeros(8, np.float32)
        burst = device.prepare_model(path, priority=priority).configure_execution_burst()
        execution = burst.create_reusable_execution(hal.Request([x], [y]))
        for step in range(300):
            x[...] = 1000 * thread + step
            execution.compute_alone() if step % 37 == thread else execution.compute()
            np.testing.assert_array_equal(y, x + 1)

    with hal.connect(driver.address) as connection, ThreadPoolExecutor(6) as threads:
        device = connection.device()
        list(threads.map(call_often, range(6), timeout=PATIENCE))


def test_a_model_that_nobody_calls_has_few_threads(start_driver, saved):
    own, path = start_driver(), saved(models.relu())
    with nnburst.load(path, address=own.address, threads=1):
        eventually(lambda: own.worker(path.stem).num_threads() <= 5)


@pytest.mark.parametrize("size", ["small", "large"])
def test_threads_follow_the_load(start_driver, saved, size):
    """A small model changes sessions, and a large one pauses its threads."""
    need(len(CORES) > 1, "two cores")
    own = start_driver("--threads=2", "--log-level=debug")
    path = saved(networks.mlp(layers=3 if size == "small" else 40))
    rows = 8192 if size == "small" else 512

    def threads():
        changes = [line for line in own.log.read_text().splitlines() if "threads for each" in line]
        return int(changes[-1].split("] ")[1].split()[0]) if changes else 2

    with nnburst.load(path, address=own.address) as model, ExitStack() as stack:
        worker, stop = own.worker(path.stem), threading.Event()

        def call_until_stopped():
            while not stop.is_set():
                model.run(np.ones((rows, 256), np.float32))

        stack.callback(stop.set)
        running = [in_thread(call_until_stopped) for _ in range(3)]
        eventually(lambda: threads() == 1)
        stop.set()
        for caller in running:
            caller.result(PATIENCE)
        eventually(lambda: threads() == 2)

        def works_on_two_threads():
            before = {thread.id: thread.user_time for thread in worker.threads()}
            model.run(np.ones((8 * rows, 256), np.float32))
            return sum(t.user_time > before.get(t.id, 0) + 0.015 for t in worker.threads()) > 1

        eventually(works_on_two_threads)
    eventually(lambda: not own.model(path.stem))
    assert "died" not in own.log.read_text()


def test_a_seeded_generator_goes_on_as_in_process(driver):
    node = models.node("RandomUniformLike", ["x"], ["y"], seed=1.0)
    content = models.build([node], [models.value("x", [4])], [models.value("y", [4])])
    session, x = models.in_process(content.SerializeToString()), np.zeros(4, np.float32)
    with nnburst.load(content.SerializeToString(), address=driver.address) as model:
        for _ in range(20_000):
            assert model.run(x)["y"].tobytes() == session.run(None, {"x": x})[0].tobytes()


def test_litert_in_the_loop_gives_the_interpreters_answers(driver):
    need(real_models.KWS.exists(), "the test models")
    from nnburst.cli.engines import in_process

    feeds, noise = real_models.kws_feeds(), np.random.default_rng(1)
    own = in_process(str(real_models.KWS), "cpu", 1, feeds)
    with nnburst.load(real_models.KWS, address=driver.address, threads=1) as model:
        maps = Path(f"/proc/{driver.worker(real_models.KWS.stem).pid}/maps")

        def agree():
            for _ in range(200):
                feeds["input_1"][...] = noise.integers(-128, 128, feeds["input_1"].shape)
                np.testing.assert_equal(list(model.run(feeds).values()), own())
            return "libLiteRt.so" in maps.read_text()

        eventually(agree)
        assert agree()
        twice = model.run(np.concatenate([feeds["input_1"]] * 2))
        np.testing.assert_equal(list(twice.values()), [np.concatenate(own() * 2)])
