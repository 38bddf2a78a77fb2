"""Workers and daemons that die."""

import threading

import numpy as np
import psutil
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import cli, is_gone, kill, suspended
from tests.support.puppet import CRASH, HOLD, vector
from tests.support.waiting import eventually, in_thread


def test_calls_carry_on_after_the_worker_is_killed(load, saved, driver):
    path = saved(models.add(1))
    model = load(path)
    call = model.bind((1,))
    x, y = call.inputs["x"], call.outputs["y"]
    for step in range(4):
        x[...] = step
        call.run()
        assert model.run([step])["y"] == y == step + 1
        assert call.outputs["y"] is y
        kill(driver.worker(path.stem))


def test_model_given_as_bytes_recovers(load, driver):
    model = load(models.add(41.5).SerializeToString())
    [name] = [row["name"] for row in driver.status()["models"] if "bytes" in row["name"]]
    kill(driver.worker(name))
    assert model.run([1])["y"] == 42.5


def test_call_that_was_running_is_retried(load, puppet, driver):
    slow = puppet()
    answer = in_thread(load(slow.path).run, HOLD)
    with slow.held():
        kill(driver.worker(slow.name))
    slow.held().close()
    np.testing.assert_array_equal(answer.result()["y"], HOLD + 1)


def test_model_returns_unaided_and_is_unready_meanwhile(load, puppet, driver):
    slow = puppet(on_prepare="hold")
    loading = in_thread(load, slow.path)
    slow.held().close()
    loading.result()
    first = driver.worker(slow.name)
    kill(first)
    with slow.held():
        row = driver.model(slow.name)
        assert (row["state"], row["restarts"]) == ("loading", 1)
        assert "SIGKILL" in row["reason"]
    assert driver.worker(slow.name) != first


def test_input_that_crashes_twice_raises_and_hurts_nobody_else(load, puppet, driver):
    shared = puppet(run_seconds=0.005)
    poisoned, innocent, done = load(shared.path), load(shared.path), threading.Event()

    def keep_calling():
        count = 0
        while not done.is_set() or not count:
            count += 1
            assert innocent.run(vector(count))["y"][0] == count + 1

    callers = [in_thread(keep_calling) for _ in range(2)]
    try:
        for _ in range(2):
            with pytest.raises(nnburst.DeadObjectError, match="twice"):
                poisoned.run(CRASH)
    finally:
        done.set()
    for caller in callers:
        caller.result()
    assert poisoned.run(vector(1))["y"][0] == 2
    row = driver.model(shared.name)
    assert row["restarts"] == 4
    assert "SIGSEGV" in row["reason"]


def test_worker_killed_in_prepare_is_a_typed_error(load, puppet, driver):
    other, slow = load(models.add(1)), puppet(on_prepare="hold")
    loading = in_thread(load, slow.path)
    with slow.held():
        kill(psutil.Process(driver.model(slow.name)["worker_pid"]))
    with pytest.raises(nnburst.DeadObjectError, match=f"SIGKILL while it loaded .*{slow.name}"):
        loading.result()
    assert other.run([1])["y"] == 2


def test_model_that_always_crashes_backs_off_while_the_others_serve(
    start_driver, puppet, saved, folder
):
    doomed, good, broken = puppet(on_prepare="crash"), saved(models.add(1)), folder / "cut.onnx"
    broken.write_bytes(b"not a model")
    own = start_driver(doomed.path, broken, good)

    def refusal():
        with pytest.raises(nnburst.DeadObjectError, match="SIGSEGV") as caught:
            nnburst.load(doomed.name, address=own.address)
        return "keeps failing" in str(caught.value)

    eventually(refusal)
    loads = doomed.loads
    assert refusal()
    assert doomed.loads == loads <= 6
    assert own.model(doomed.name)["state"] == "failed"
    assert "cut.onnx" in own.model("cut")["reason"]
    assert "SIGSEGV" in cli("status", "--address", own.address).stdout
    with nnburst.load(good.stem, address=own.address) as model:
        assert model.run([1])["y"] == 2

    models.save(models.add(5), broken)
    own.worker("cut")
    with nnburst.load("cut", address=own.address) as mended:
        assert mended.run([1])["y"] == 6


def test_clients_outlive_the_daemon_and_workers_do_not(load, start_driver, saved):
    own, path = start_driver(), saved(models.add(1))
    model = load(path, on=own)
    call = model.bind((1,))
    call.inputs["x"][...] = 4
    call.run()
    own.await_rest()
    workers = own.processes()[1:]
    with suspended(own.worker(path.stem)):
        own.kill()
        eventually(lambda: all(map(is_gone, workers)))
    with pytest.raises(nnburst.DeadObjectError, match="no driver answers"):
        model.run([1])
    own.start()
    call.inputs["x"][...] = 8
    call.run()
    assert (model.run([1])["y"], call.outputs["y"]) == (2, 9)


def test_recovery_refuses_a_changed_file_and_a_new_load_gets_it(load, saved, driver):
    path = saved(models.add(1))
    original, old = path.read_bytes(), load(path)
    worker = driver.worker(path.stem)
    path.write_bytes(original.replace(np.float32(1).tobytes(), np.float32(2).tobytes()))
    assert (old.run([0])["y"], load(path).run([0])["y"]) == (1, 2)
    kill(worker)
    with pytest.raises(nnburst.DeadObjectError, match=f"{path.name}' has changed"):
        old.run([0])
    path.write_bytes(original)
    assert old.run([0])["y"] == 1


def test_models_of_one_gpu_share_a_worker_and_recover_together(load, puppet, driver):
    first, second, on_cpu = puppet(), puppet(), puppet()
    both = [load(model.path, device="puppet-gpu") for model in (first, second)]
    load(on_cpu.path)
    worker = driver.worker(first.name)
    assert worker == driver.worker(second.name) != driver.worker(on_cpu.name)
    kill(worker)
    assert [model.run(vector(1))["y"][0] for model in both] == [2, 2]
    worker = driver.worker(second.name)
    both[0].close()
    eventually(lambda: not driver.model(first.name))
    assert both[1].run(vector(2))["y"][0] == 3
    assert driver.worker(second.name) == worker
