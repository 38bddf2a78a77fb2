"""`--memory`, the machine's own limit, and `max_memory`."""

import math
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnburst
from tests.support import onnx_models
from tests.support.drivers import cli
from tests.support.gates import busy, posted_calls
from tests.support.needs import need
from tests.support.objects import Tool
from tests.support.waiting import PATIENCE, eventually, in_thread

pytestmark = pytest.mark.slow

FOR_TWO = "--memory", "400M"


class Heavy(Tool):
    """With its worker it takes about 170 MB."""

    def __init__(self, label, megabytes=130):
        super().__init__(label)
        self.weights = [np.ones(megabytes * 10**6, np.uint8)]

    def grow(self, megabytes):
        self.weights.append(np.ones(megabytes * 10**6, np.uint8))
        return os.getpid()


@pytest.fixture
def heavy(share):
    def heavy(driver, name, *args, stateful=False, **keywords):
        return share(Heavy, driver, args=[name, *args], name=name, stateful=stateful, **keywords)

    return heavy


def loaded(driver):
    return {row["name"] for row in driver.status()["models"] if row["state"] == "ready"}


def test_the_least_recently_used_goes_and_comes_back(start_driver, heavy):
    driver = start_driver(*FOR_TWO)
    a, b = heavy(driver, "a"), heavy(driver, "b")
    assert (b.label, a.label) == ("b", "a")
    assert heavy(driver, "c").label == "c"
    eventually(lambda: loaded(driver) == {"a", "c"})
    assert b.label == "b" and loaded(driver) == {"b", "c"}
    assert "'b' is unloaded, since --memory is used up" in driver.log.read_text()


def test_what_has_something_to_lose_stays(start_driver, heavy):
    driver = start_driver(*FOR_TWO)
    changed, reading = heavy(driver, "changed", stateful=None), heavy(driver, "reading")
    stream, _ = reading.numbers(2), changed.add()
    with pytest.raises(nnburst.ResourceExhaustedError) as refusal:
        heavy(driver, "c")
    assert "400 MB, of which 3" in str(refusal.value) and "'changed', 'reading'" in str(
        refusal.value
    )
    assert list(stream) == [0, 1] and heavy(driver, "c").label == "c"
    assert (reading.label, changed.add()) == ("reading", 2)


def test_a_model_that_cannot_fit_harms_no_other(start_driver, heavy):
    pid = heavy(driver := start_driver(*FOR_TWO), "a").pid
    with pytest.raises(nnburst.ResourceExhaustedError, match=r"takes 4\d\d MB.* is 400 MB; raise"):
        heavy(driver, "large", 400)
    assert driver.worker("a").pid == pid


def test_an_object_whose_files_have_changed_stays(start_driver, share, heavy, folder):
    (path := folder / "label").write_text("first")
    driver = start_driver(*FOR_TWO)
    edited = share(lambda: Heavy(path.read_text()), driver, stateful=False)
    path.write_text("second")
    assert [heavy(driver, name).label for name in "ab"] == ["a", "b"]
    assert edited.label == "first"


def test_busy_callers_of_more_models_than_fit_all_get_on(start_driver, heavy, saved, cleanup):
    driver = start_driver("--memory", "250M")
    objects = [
        heavy(driver, "a"),
        heavy(driver, "b", concurrency=2),
        heavy(driver, "c", batched=["double"]),
    ]
    weight = np.ones((30 * 10**6), np.float32)
    nodes = [onnx_models.helper.make_node("Gather", ["w", "x"], ["y"])]
    tensors = [onnx_models.value("x", ["n"], "int64")], [onnx_models.value("y", ["n"])]
    path = saved(onnx_models.build(nodes, *tensors, w=weight))
    model = cleanup.enter_context(nnburst.load(path, address=driver.address))
    calls = [lambda tool=tool: tool.double([0.5]) for tool in objects]
    calls.append(lambda: model.run([3])["y"].tolist())
    workers, done = [set() for _ in calls], []

    def call(at):
        while not done:
            assert calls[at]() == [1]

    def have_all_come_back():
        for found, row in zip(workers, driver.status()["models"], strict=True):
            found |= {row["worker_pid"]} - {None}
        return all(len(found) > 2 for found in workers)

    with ThreadPoolExecutor(8) as threads:
        callers = threads.map(call, [*range(4)] * 2)
        try:
            eventually(have_all_come_back, 2 * PATIENCE)
        finally:
            done.append(True)
        list(callers)
    assert not any(row["errors"] or row["restarts"] for row in driver.status()["models"])


def test_a_change_that_waits_during_an_unloading_is_not_lost(start_driver, heavy, gate):
    driver = start_driver("--memory", "250M")
    first = heavy(driver, "first", stateful=None, batched=["hold"])
    with busy(first, gate):
        adding = in_thread(first.add)
        eventually(lambda: posted_calls(first) == 2)
        heavy(driver, "second")
        eventually(lambda: len(loaded(driver)) == 2)
    assert (adding.result(PATIENCE), first.add()) == (1, 2)


def test_a_factory_may_share_another_object(start_driver, share):
    address = (driver := start_driver("--memory", "2G")).address
    outer = share(lambda: [nnburst.share(Tool, address=address).limit], driver, timeout=PATIENCE)
    assert outer[0] == 7


def test_names_and_the_config(start_driver, heavy, folder):
    (config := folder / "config.toml").write_text('memory = "2 GiB"')
    driver = start_driver("--config", config)
    for name in "ab":
        given = {
            "args": [name],
            "stateful": False,
            "idle_unload": math.inf if name == "a" else None,
        }
        nnburst.publish(name, factory=Heavy, address=driver.address, **given)
    config.write_text('memory = "200M"')
    driver.process.send_signal(signal.SIGHUP)
    eventually(lambda: loaded(driver) == {"a"})
    with nnburst.share(name="b", address=driver.address) as b:
        assert b.label == "b"  # Rather than fail, it goes over the budget for a moment.


def test_a_driver_on_demand_takes_the_variable(on_demand, monkeypatch):
    monkeypatch.setenv("NNBURST_MEMORY", "lots")
    with pytest.raises(nnburst.InvalidArgumentError, match="NNBURST_MEMORY is a size such as"):
        nnburst.share(Tool)
    monkeypatch.setenv("NNBURST_MEMORY", "100M")
    with pytest.raises(nnburst.ResourceExhaustedError, match="100 MB"):
        nnburst.share(Heavy, args=["a"])
    assert "under 1 MB; give a unit" in cli("serve", "--memory", "4").stderr


def test_without_the_flag_models_go_as_the_machine_fills(start_driver, heavy, folder):
    """The driver sees a /proc/meminfo that the test writes."""

    def leave(megabytes):
        with (folder / "meminfo").open("r+") as file:
            file.write(f"MemTotal: 2000000 kB\nMemAvailable: {megabytes * 1000:9} kB\n")

    (folder / "meminfo").touch()
    leave(1500)
    mount = f'mount --bind {folder}/meminfo /proc/meminfo && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    need(subprocess.run([*prefix, "true"], capture_output=True).returncode == 0, "namespaces")
    driver = start_driver(prefix=prefix)
    changed, idle = heavy(driver, "changed", stateful=True), heavy(driver, "idle")
    leave(10)
    eventually(lambda: loaded(driver) == {"changed"})
    assert (heavy(driver, "new").label, idle.label, changed.add()) == ("new", "idle", 1)


@pytest.mark.parametrize("keywords", [{}, {"concurrency": 2}, {"replicas": 2}], ids=str)
def test_a_worker_that_grows_is_replaced_between_calls(driver, heavy, name, keywords):
    leaky, pids = heavy(driver, name, 0, max_memory="100MB", **keywords), set()

    def call(_):
        while len(pids) < 4:
            pid = leaky.grow(0)
            pids.add(pid if pid in pids else leaky.grow(80))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(call, range(3)))
    assert not any(row["errors"] for row in driver.status()["models"] if row["name"] == name)


def test_one_that_has_something_to_lose_says_so(driver, heavy, name):
    leaky = heavy(driver, name, 0, max_memory=10**8, stateful=None)
    pid = leaky.grow(100)
    eventually(lambda: "past its max_memory of 100 MB" in driver.model(name)["reason"])
    assert leaky.pid == pid and b"has something to lose" in driver.log.read_bytes()


@pytest.mark.parametrize(
    ("size", "error", "message"),
    [
        ("100M", nnburst.ResourceExhaustedError, "as soon as it is built"),
        ("4 gigs", nnburst.InvalidArgumentError, "max_memory is a size"),
        (512, nnburst.InvalidArgumentError, "give a unit"),
    ],
)
def test_a_max_memory_that_cannot_hold_is_refused(driver, heavy, name, size, error, message):
    with pytest.raises(error, match=message):
        heavy(driver, name, max_memory=size)
