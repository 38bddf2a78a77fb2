"""The OpenCL device, and the thread budget, through a real driver."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnburst
from tests.support import networks, real_models
from tests.support import onnx_models as models
from tests.support.drivers import cli, kill, mapped_pools
from tests.support.needs import IN_CI, need, need_opencl
from tests.support.puppet import seen, vector
from tests.support.waiting import eventually

# PoCL compiles each kernel on first use.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def on_opencl(driver, cleanup):
    need_opencl()
    return lambda path, device="opencl": cleanup.enter_context(
        nnburst.load(path, address=driver.address, device=device)
    )


def assert_same_answers(model, path, *all_feeds):
    session = models.in_process(path)
    for feeds in all_feeds:
        for ours, theirs in zip(model.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5 * np.abs(theirs).max())


def image(*shape):
    return {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}


def capabilities(driver):
    return {device["name"]: device["capabilities"] for device in driver.status()["devices"]}


@pytest.mark.parametrize("largest", [48, 1])
def test_device_with_small_work_groups(start_driver, saved, largest):
    need_opencl()
    own = start_driver(prefix=["env", f"POCL_MAX_WORK_GROUP_SIZE={largest}"])
    random, node = np.random.default_rng(0), models.node
    nodes = [
        node("Conv", ["x", "filters"], ["a"], pads=[1] * 4),
        node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2]),
        node("MatMul", ["b", "matrix"], ["c"]),
        node("Add", ["c", "c"], ["d"]),
        node("Softmax", ["d"], ["y"]),
    ]
    weights = {"filters": (70, 20, 3, 3), "matrix": (8, 130)}
    weights = {name: random.normal(0, 0.1, size).astype("f") for name, size in weights.items()}
    ends = [models.value("x", [2, 20, 9, 9])], [models.value("y", None)]
    path = saved(models.build(nodes, *ends, **weights))
    with nnburst.load(path, address=own.address, device="opencl") as model:
        assert_same_answers(model, path, image(2, 20, 9, 9))
        assert own.model(path.stem)["placement"] == {"opencl": 5}


def test_mobilenet_runs_wholly_on_the_device_in_little_memory(on_opencl, saved, driver):
    path, feeds = saved(networks.mobilenet_v2()), image(1, 3, 224, 224)
    assert_same_answers(on_opencl(path), path, feeds)
    row = driver.model(path.stem)
    assert row["placement"] == {"opencl": 100}
    assert 0 < row["planned_bytes"] <= row["intermediate_bytes"] / 3
    request = feeds["x"].nbytes + 4000
    in_place = eventually(lambda: capabilities(driver)["opencl"])["shares_host_memory"]
    expected = (2 * request, 0) if in_place else (request, request)
    assert (row["bytes_imported"], row["bytes_copied"]) == expected


def test_resnet_with_dynamic_shapes(on_opencl, saved, driver):
    path = saved(networks.resnet_18(["n", 3, "h", "w"]))
    shapes = (1, 3, 32, 32), (3, 3, 65, 40), (1, 3, 32, 32)
    model = on_opencl(path)
    assert_same_answers(model, path, *(image(*shape) for shape in shapes))
    assert model.run(image(0, 3, 32, 32))["y"].shape == (0, 1000)
    assert list(driver.model(path.stem)["placement"]) == ["opencl"]


def test_silero(on_opencl):
    need(real_models.SILERO.exists(), real_models.SILERO)
    assert_same_answers(
        on_opencl(real_models.SILERO), real_models.SILERO, real_models.silero_feeds()
    )


def test_minilm_is_divided_between_the_devices(on_opencl, driver):
    path = real_models.minilm(download=IN_CI)
    need(path, "MiniLM, which `make bench` downloads")
    assert_same_answers(on_opencl(path), path, *map(real_models.minilm_feeds, (32, 7)))
    [row] = [row for row in driver.status()["models"] if row["device"] == "opencl"]
    assert row["placement"]["opencl"] > row["placement"]["cpu"] > 0


def test_models_share_a_worker_run_at_once_and_recover(on_opencl, saved, driver):
    paths = [saved(models.add(amount)) for amount in (0, 1)]
    both = [on_opencl(paths[0]), on_opencl(paths[1], "opencl:0")]

    def call_often(thread):
        for step in range(50):
            x = np.full(1 + step, 100 * thread + step, np.float32)
            np.testing.assert_array_equal(both[thread % 2].run(x)["y"], x + thread % 2)

    for _ in range(2):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(call_often, range(4)))
        worker = driver.worker(paths[0].stem)
        assert worker == driver.worker(paths[1].stem)
        kill(worker)


def test_device_keeps_no_pool_of_a_closed_call(on_opencl, saved, driver):
    path = saved(models.add(1))
    with on_opencl(path).bind((5,)) as call:
        call.run()
    eventually(lambda: not mapped_pools(driver.worker(path.stem)))


def test_status_shows_capabilities(on_opencl, driver):
    assert eventually(lambda: capabilities(driver)["opencl"])["compute_units"] >= 1
    assert "compute_units: " in cli("status", "--address", driver.address).stdout


def test_no_such_device(on_opencl, saved):
    with pytest.raises(nnburst.DeviceUnavailableError, match=r"no OpenCL device 99 \(opencl:0 is"):
        on_opencl(saved(models.relu()), "opencl:99")


@pytest.mark.parametrize("lacking", ["runtime", "extra"])
def test_error_says_what_to_install(start_driver, saved, folder, monkeypatch, lacking):
    need_opencl()
    prefix = ()
    if lacking == "runtime":
        monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))
        monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    else:
        (folder / "sitecustomize.py").write_text("import sys; sys.modules['pyopencl'] = None")
        prefix = "env", f"PYTHONPATH={folder}"
    own = start_driver(prefix=prefix)
    advice = "pocl-opencl-icd" if lacking == "runtime" else r"pip install '\.\[opencl\]'"
    with pytest.raises(nnburst.DeviceUnavailableError, match=advice):
        nnburst.load(saved(models.relu()), address=own.address, device="opencl")
    eventually(lambda: "opencl" not in capabilities(own))


def threads_of(puppet, driver, cleanup, **keywords):
    model = cleanup.enter_context(nnburst.load(puppet().path, address=driver.address, **keywords))
    return seen(model.run(vector(0))["seen"])["threads"]


def test_models_divide_the_thread_budget(start_driver, puppet, cleanup):
    own = start_driver("--threads=6")
    assert [threads_of(puppet, own, cleanup) for _ in range(3)] == [6, 3, 2]
    assert [threads_of(puppet, own, cleanup, threads=n) for n in (4, 99)] == [4, 6]


def test_threads_option_confines_all_workers_to_the_same_cores(start_driver, puppet, cleanup):
    own = start_driver("--threads=1")
    assert [threads_of(puppet, own, cleanup) for _ in range(2)] == [1, 1]
    status = json.loads(cli("status", "--json", "--address", own.address).stdout)
    cores = {core for row in status["models"] for core in os.sched_getaffinity(row["worker_pid"])}
    assert len(cores) == eventually(lambda: capabilities(own)["cpu"])["threads"] == 1
