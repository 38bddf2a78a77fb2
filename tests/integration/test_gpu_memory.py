"""More models than fit a GPU, on a fake one. test_cuda_sharing.py has the real one."""

import random
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import nnburst
from tests.support import fake_gpu
from tests.support.drivers import SEARCH_PATH, cli, kill, suspended
from tests.support.fake_gpu import CONTEXT, MB, Network, OtherEngine
from tests.support.needs import need
from tests.support.waiting import eventually, in_thread

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    need(shutil.which("cc"), "a C compiler")
    fake_gpu.build(folder := tmp_path_factory.mktemp("gpu"))
    return folder


@pytest.fixture
def gpu(libraries, folder, monkeypatch):
    gpu = fake_gpu.Gpu(folder, 100_000)
    monkeypatch.setenv("FAKE_GPU", str(gpu.path))
    monkeypatch.setenv("FAKE_GPU_STALL", str(gpu.stall))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))
    return gpu


@pytest.fixture
def serve(gpu, libraries, start_driver, share):
    """Returns the driver, and what shares an object there. Two of 40 MB fit in 120."""

    def serve(*flags, size=None):
        if size:
            gpu.resize(size)
        driver = start_driver(*flags, prefix=["env", f"PYTHONPATH={libraries}:{SEARCH_PATH}"])

        def on_gpu(value, *args, factory=Network, **keywords):
            return share(factory, driver, name=f"m{value}", args=[value, *args], **keywords)

        return driver, on_gpu

    return serve


def asleep(driver):
    return {row["name"] for row in driver.status()["models"] if row["asleep"]}


@pytest.mark.parametrize("lack", ["budget", "card", "card that tells nothing"])
def test_the_least_recently_used_sleeps_and_loses_nothing(serve, gpu, lack, monkeypatch):
    if "nothing" in lack:
        monkeypatch.setenv("FAKE_GPU_TELLS_NOTHING", "1")
    driver, on_gpu = serve("--gpu-memory=120Mi") if lack == "budget" else serve(size=120)
    first, second = on_gpu(10), on_gpu(20)
    addresses = second.read()[1]
    assert (second.add(), first.add(), asleep(driver)) == (21, 11, set())
    third = on_gpu(30)
    assert asleep(driver) == {"m20"}
    assert (third.add(), second.read()) == (31, (21, addresses))
    assert asleep(driver) == {"m10"}
    rows = {name: driver.model(name) for name in ("m10", "m20", "m30")}
    assert [(row["sleeps"], row["wakes"], row["restarts"]) for row in rows.values()] == [
        (1, 0, 0),
        (1, 1, 0),
        (0, 0, 0),
    ]
    if "nothing" not in lack:
        sizes = [row["gpu_memory_bytes"] for row in rows.values()]
        assert sizes == [CONTEXT, CONTEXT + 40 * MB, CONTEXT + 40 * MB]
    assert first.add() == 12
    assert gpu.peak_megabytes <= 120


def test_status_and_metrics(serve):
    driver, on_gpu = serve("--gpu-memory=70Mi", "--metrics=127.0.0.1:0")
    first, _ = on_gpu(1), on_gpu(2)
    first.read()
    table = cli("status", "--address", driver.address).stdout
    assert "GPU_MEMORY  SLEEPS/WAKES" in table
    assert [line.split()[1] for line in table.splitlines()[-2:]] == ["ready", "asleep"]
    with urllib.request.urlopen(f"http://{driver.status()['metrics']}/metrics") as page:
        text = page.read().decode()
    for name, model, value in ("sleeps_total", 1, 1), ("wakes_total", 2, 0), ("model_asleep", 2, 1):
        assert f'nnburst_{name}{{device="cpu",model="m{model}"}} {value}.0' in text
    assert 'nnburst_gpu_memory_bytes{device="cpu",model="m1"} 4.6137344e+07' in text


@pytest.mark.parametrize("concurrency", [1, 4])
def test_models_that_are_built_at_once_take_turns(serve, gpu, concurrency):
    driver, on_gpu = serve("--gpu-memory=130Mi")

    def call(seed):
        choices = random.Random(seed).choices(range(6), k=25 if concurrency == 1 else 5)
        return [models[number].read()[0] == number for number in choices]

    with ThreadPoolExecutor(6) as threads:
        models = list(threads.map(lambda n: on_gpu(n, concurrency=concurrency), range(6)))
        assert all(map(all, threads.map(call, range(6))))
    assert gpu.peak_megabytes <= 130
    assert not any(row["restarts"] or row["errors"] for row in driver.status()["models"])


def test_a_call_that_needs_more_waits_for_it_and_runs_once(serve, gpu):
    _, on_gpu = serve("--gpu-memory=120Mi")
    models = on_gpu(10), on_gpu(20)

    def call(model):
        return [model.scratch(50) for _ in range(3)]

    with ThreadPoolExecutor(2) as threads:  # Each is in the way of the other, within its call.
        found = list(threads.map(call, models))
    assert found == [[(first + n,) * 3 for n in (1, 2, 3)] for first in (10, 20)]
    assert gpu.peak_megabytes <= 120


def test_a_busy_model_does_not_starve_another(serve):
    _, on_gpu = serve("--gpu-memory=70Mi")
    rare, busy = on_gpu(1), on_gpu(2)
    stop = []

    def keep_busy():
        while not stop:
            assert busy.read()[0] == 2

    others = [in_thread(keep_busy) for _ in range(3)]
    try:
        assert [rare.add() for _ in range(5)] == [2, 3, 4, 5, 6]
    finally:
        stop.append(True)
    assert [other.result() for other in others] == [None] * 3


@pytest.mark.parametrize("lack", ["budget", "card"])
def test_a_model_that_cannot_fit_alone_is_refused_with_the_figures(serve, lack):
    driver, on_gpu = serve("--gpu-memory=100M") if lack == "budget" else serve(size=100)
    small = on_gpu(1)
    figures = "--gpu-memory is 100 MB" if lack == "budget" else "the GPU has 105 MB"
    with pytest.raises(nnburst.ResourceExhaustedError, match=f"needs at least 2.. MB.*{figures}"):
        on_gpu(2, 200, 200)
    assert asleep(driver) == set()
    with pytest.raises(nnburst.ResourceExhaustedError, match=figures):
        on_gpu(3, 200)
    # Where the card is full, a private copy would get the engine's error too.
    error = nnburst.ResourceExhaustedError if lack == "budget" else RuntimeError
    with pytest.raises(error, match=figures if lack == "budget" else "CUDA out of memory"):
        small.scratch(200)
    assert small.scratch(20) == (3, 3, 3)


def test_a_model_that_cannot_wake_keeps_its_state(serve, gpu):
    _, on_gpu = serve(size=70)
    first, second = on_gpu(1), on_gpu(2)
    assert (first.add(), second.add()) == (2, 3)
    gpu.resize(30)
    with pytest.raises(nnburst.ResourceExhaustedError, match="the GPU has 31 MB"):
        first.add()
    gpu.resize(70)
    assert first.add() == 3


def test_a_thread_of_the_objects_own_wakes_it(serve, gate):
    driver, on_gpu = serve("--gpu-memory=70Mi")
    (first := on_gpu(10)).add_later(gate.getsockname())
    with gate.accept()[0] as thread:
        second = on_gpu(20)
        assert asleep(driver) == {"m10"}
        thread.send(b"!")
        assert thread.recv(1) == bytes([11])
    assert (second.read()[0], first.read()[0]) == (20, 11)


def test_a_call_that_computes_is_waited_for_while_others_go_on(serve, gate):
    driver, on_gpu = serve("--gpu-memory=100Mi")
    large, small, holding = on_gpu(1, 60), on_gpu(2, 10), on_gpu(3, 60)
    held = in_thread(holding.hold, gate.getsockname(), True)
    with gate.accept()[0] as call:
        waiting = in_thread(large.add)
        eventually(lambda: driver.model("m1")["running"] or driver.model("m1")["waiting"])
        for _ in range(20):
            assert small.read()[0] == 2
            assert "m3" not in asleep(driver)
        assert not waiting.done()
        call.send(b"!")
        assert (held.result(), waiting.result()) == (3, 2)


def test_a_call_that_only_waits_may_sleep_meanwhile(serve, gate):
    driver, on_gpu = serve("--gpu-memory=70Mi")
    first, second = on_gpu(1), on_gpu(2)
    assert second.ask(first) == 3  # Neither fits beside the other.
    stream = first.values(3)
    assert (next(stream), second.add(), list(stream)) == (2, 3, [3, 4])
    assert not any(row["restarts"] for row in driver.status()["models"])


def test_waiting_for_memory_is_not_being_stuck(serve, gate):
    driver, on_gpu = serve("--gpu-memory=70Mi", "--hang-timeout=2")
    first, second = on_gpu(1), on_gpu(2)
    first.add()
    held = in_thread(second.hold, gate.getsockname(), True)
    with gate.accept()[0]:
        assert first.add() == 3  # Once the other has been killed.
    assert isinstance(held.exception(), nnburst.StateLostError)
    assert driver.model("m1")["restarts"] == 0


@pytest.mark.parametrize("moment", ["asleep", "falling asleep", "waking"])
def test_a_worker_that_is_killed_is_an_ordinary_crash(serve, gpu, moment):
    driver, on_gpu = serve("--gpu-memory=70Mi")
    first, second = on_gpu(10), on_gpu(20)
    victim = driver.worker("m10")
    assert first.add() == 11
    if moment != "falling asleep":
        assert second.add() == 21
    if moment == "waking":
        nnburst.release(second)
        eventually(lambda: not driver.model("m20"))
    if moment != "asleep":
        gpu.stall.touch()
        call = in_thread(first.add if moment == "waking" else second.add)
        eventually(lambda: not gpu.stall.exists())
    kill(victim)
    if moment == "falling asleep":
        assert call.result() == 21
    with pytest.raises(nnburst.StateLostError):
        call.result() if moment == "waking" else first.add()
    assert first.add() == 11
    assert gpu.peak_megabytes <= 70


def test_a_stopped_worker_keeps_nobody_waiting_for_ever(serve):
    driver, on_gpu = serve("--gpu-memory=70Mi", "--hang-timeout=2")
    first, _ = on_gpu(1), on_gpu(2)
    with suspended(driver.worker("m2")):
        assert first.add() == 2


def test_an_update_and_a_fork_of_a_sleeping_object(serve):
    driver, on_gpu = serve("--gpu-memory=70Mi")
    first, second = on_gpu(1), on_gpu(2)
    nnburst.update("m1", {"value": 9}, address=driver.address)
    assert (second.forked(), first.read()[0], second.read()[0]) == (5, 9, 2)


def test_other_engines_are_unloaded_if_they_have_nothing_to_lose(serve):
    driver, on_gpu = serve("--gpu-memory=100Mi")
    kept, pure = on_gpu(1, factory=OtherEngine), on_gpu(2, factory=OtherEngine, stateful=False)
    pids = kept.read()[1], pure.read()[1]
    network = on_gpu(3)
    assert driver.model("m2")["state"] == "unloaded"
    assert driver.model("m1")["gpu_memory_bytes"] == 40 * MB
    assert pure.read()[1] != pids[1]
    eventually(lambda: asleep(driver) == {"m3"})
    assert (network.read()[0], kept.read()) == (3, (1, pids[0]))
    with pytest.raises(nnburst.ResourceExhaustedError, match="other models keep 46 MB"):
        on_gpu(4, 70, factory=OtherEngine)


def test_another_engine_is_built_again_once_idle_models_have_made_way(serve):
    driver, on_gpu = serve(size=70)
    network = on_gpu(1)
    assert on_gpu(2, factory=OtherEngine).read()[0] == 2
    assert asleep(driver) == {"m1"}
    with pytest.raises(nnburst.InvalidArgumentError, match="out of memory"):
        on_gpu(3, factory=OtherEngine)
    del network


def test_contexts_go_last(serve):
    driver, on_gpu = serve("--gpu-memory=50Mi")
    models = [on_gpu(number, stateful=False) for number in range(4)]
    assert [model.read()[0] for model in models] == [0, 1, 2, 3]
    states = [row["state"] for row in driver.status()["models"]]
    assert states.count("unloaded") == 2


def test_sleep_counts_against_the_hosts_budget(serve):
    driver, on_gpu = serve("--gpu-memory=320Mi", "--memory=500Mi")
    pure = on_gpu(1, 300, 100, stateful=False)
    pure.read()
    # The fake GPU's memory is the host's too, so a copy would double it.
    changed = on_gpu(2, 100, 100)
    assert driver.model("m1")["state"] == "unloaded"
    assert (driver.model("m1")["sleeps"], changed.add(), pure.read()[0]) == (0, 3, 1)
    assert asleep(driver) == {"m2"}


def test_the_budget_of_a_driver_on_demand(gpu, on_demand, monkeypatch):
    monkeypatch.setenv("NNBURST_GPU_MEMORY", "30M")
    with pytest.raises(nnburst.ResourceExhaustedError, match="--gpu-memory is 30 MB"):
        nnburst.share(Network, args=[1])
