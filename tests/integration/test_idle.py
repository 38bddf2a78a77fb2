"""Memory that an idle model gives back."""

import numpy as np
import psutil
import pytest

import nnburst
from nnburst import hal
from tests.support import onnx_models as models
from tests.support import sequence_models
from tests.support.drivers import is_gone
from tests.support.onnx_models import build, node, value
from tests.support.puppet import HOLD, vector
from tests.support.waiting import eventually, in_thread
from tests.support.ways import WAYS, caller

ZEROS = np.zeros((1, 4), np.float32)


@pytest.fixture
def thrifty(start_driver):
    return start_driver("--idle-unload", "0.3")


def await_unloading(driver, name):
    eventually(lambda: driver.model(name)["state"] == "unloaded")
    assert driver.model(name)["worker_pid"] is None


def woken_worker(driver, name, model):
    """The model may be unloaded before the status comes, since the first one probes the devices."""

    def wake():
        model.run(ZEROS)
        return driver.model(name)["worker_pid"]

    return psutil.Process(eventually(wake))


def let_the_limit_pass(driver, load, saved):
    """Another model's unloading shows that those before it have been looked at."""
    for _ in range(2):
        load(path := saved(models.relu()), driver)
        await_unloading(driver, path.stem)


@pytest.mark.parametrize("way", WAYS)
def test_the_next_call_brings_it_back_whatever_became_of_its_file(thrifty, load, saved, way):
    call = caller(way, load(path := saved(models.two_layers(1)), thrifty), ZEROS.shape)
    for count in 1, 2:
        assert set(call(ZEROS).flat) == {1}
        await_unloading(thrifty, path.stem)
        path.write_bytes(b"something else")
        row = thrifty.model(path.stem)
        assert (row["executions"], row["restarts"], row["reason"]) == (count, 0, "")
    assert set(call(ZEROS).flat) == {1}


@pytest.mark.slow
def test_a_name_has_its_own_limit_and_keeps_its_updates(publish, update, load, name, driver):
    publish(models.two_layers(1), idle_unload=1)
    worker = woken_worker(driver, name, model := load(name))
    for number in 2, 3:
        update(models.layer_weights(number))
        await_unloading(driver, name)
    eventually(lambda: is_gone(worker))
    assert set(model.run(ZEROS)["y"].flat) == {model.version} == {3}


def test_calls_that_race_with_unloading_all_succeed(start_driver, load, saved):
    own = start_driver("--idle-unload", "0.01")
    model = load(path := saved(models.add(1)), own)
    for number in range(6):
        eventually(lambda: own.model(path.stem)["state"] == "unloaded" or number % 2)  # noqa: B023
        assert model.run([number])["y"] == number + 1


def test_what_would_be_missed_stays(thrifty, load, saved, puppet, share, connect):
    stream = load(
        path := saved(sequence_models.running_sum()), thrifty, state={"next_total": "total"}
    )
    stream.run(x := np.ones((1, 3), np.float32))
    (counter := share(on=thrifty, stateful=True)).add()
    prepared = connect(thrifty).device().prepare_model(saved(models.add(1)))
    running = in_thread(load((slow := puppet()).path, thrifty).run, HOLD)
    with slow.held():
        let_the_limit_pass(thrifty, load, saved)
    assert running.result()["y"][0] == HOLD[0] + 1 and slow.loads == 1
    assert (stream.run(x)["y"][0, 0], counter.add()) == (2, 2)
    prepared.execute(hal.Request([vector(1)], [vector(0)]))
    stream.reset()
    await_unloading(thrifty, path.stem)
    assert stream.run(x)["y"][0, 0] == 1


def test_an_object_without_state_is_built_again(thrifty, share):
    tool = share(on=thrifty, name="tool")
    worker = psutil.Process(tool.pid)
    await_unloading(thrifty, "tool")
    eventually(lambda: is_gone(worker))
    assert tool(2) == 4


@pytest.mark.slow
def test_a_worker_gives_back_the_peak_of_its_largest_job(start_driver, saved, cleanup):
    nodes = [
        node("Expand", ["one", "x"], ["wide"]),
        node("Sin", ["wide"], ["sine"]),
        node("ReduceMax", ["sine"], ["y"]),
    ]
    ends, own = ([value("x", [1], "int64")], [value("y", [1])]), start_driver()
    arena, in_python = {"enable_cpu_mem_arena": True}, {"session.set_denormal_as_zero": "1"}
    jobs = [
        (
            saved(build(nodes, *ends, one=np.ones(1, np.float32))),
            {"options": given},
            [4],
            [125 << 20],
        )
        for given in (arena, arena | in_python)
    ]
    jobs.append((saved(models.add(1)), {}, [0.0], np.ones(64 << 20, np.float32)))
    began = []
    for path, keywords, small, large in jobs:
        model = cleanup.enter_context(nnburst.load(path, address=own.address, **keywords))
        expected, worker = model.run(small)["y"], own.worker(path.stem)
        began.append((worker, worker.memory_info().rss, model, small, expected))
        for _ in range(3):
            model.run(large)
        assert worker.memory_info().rss > began[-1][1] + 400e6
    for worker, before, model, small, expected in began:
        eventually(lambda: worker.memory_info().rss < before + 100e6, 45)  # noqa: B023
        assert model.run(small)["y"] == expected


def test_a_spare_worker_waits_for_an_unloaded_model(thrifty, load, saved):
    model = load(path := saved(models.two_layers(1)), thrifty)
    worker = woken_worker(thrifty, path.stem, model)
    await_unloading(thrifty, path.stem)
    eventually(lambda: is_gone(worker))
    [spare] = eventually(thrifty.spares)
    model.run(ZEROS)
    await_unloading(thrifty, path.stem)
    eventually(lambda: is_gone(spare))  # It took the model, and went with it.
    model.close()
    eventually(lambda: not thrifty.spares())
