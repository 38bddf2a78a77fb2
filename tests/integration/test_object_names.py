"""`publish` and `update` of Python objects, and `share` by a name alone."""

import asyncio
import itertools
import json
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest

import nnburst
from tests.support import onnx_models
from tests.support.drivers import ROOT, cli, descriptors, is_gone, kill
from tests.support.gates import busy
from tests.support.needs import need_module
from tests.support.objects import Tool, Weights
from tests.support.waiting import PATIENCE, eventually, in_thread


@pytest.fixture
def deploy(driver, name):
    def deploy(factory=Tool, *args, on=driver, **keywords):
        return nnburst.publish(name, factory=factory, args=args, address=on.address, **keywords)

    yield deploy
    with suppress(nnburst.InvalidArgumentError):
        nnburst.unpublish(name, address=driver.address)


@pytest.fixture
def follow(driver, name, cleanup):
    def follow(on=driver, **keywords):
        return cleanup.enter_context(nnburst.share(name=name, address=on.address, **keywords))

    return follow


@pytest.mark.slow
@pytest.mark.parametrize(
    "keywords", [{}, {"concurrency": 4}, {"replicas": 2}, {"batched": ["double"]}], ids=str
)
def test_no_call_or_stream_fails_while_versions_change(deploy, follow, keywords):
    class Versioned(Tool):
        def tell(self):
            return self.label

        def repeat(self):
            yield from [self.label] * 5

    assert deploy(Versioned, 1, **keywords) == 1
    tool, published, stop = follow(), [1], threading.Event()

    async def read_async():
        return [item async for item in await tool.repeat.run_async()]

    ways = [
        lambda: [tool.tell()],
        lambda: list(tool.repeat()),
        lambda: asyncio.run(read_async()),
        lambda: tool.double([1]) and [tool.label],
    ]

    def call(way):
        while not stop.is_set():
            least, (found,) = published[0], set(way())
            assert found >= least

    with ThreadPoolExecutor() as threads:
        callers = threads.map(call, ways)
        try:
            for version in 2, 3, 4:
                assert deploy(Versioned, version, **keywords) == version
                published[0] = version
        finally:
            stop.set()
        list(callers)


def test_open_streams_end_on_the_old_version_which_then_goes(deploy, follow):
    deploy(Tool, "old")
    tool, idle = follow(), follow()
    old, database = psutil.Process(idle.pid), tool.database
    streams = [tool.numbers(3), tool.numbers(300)]
    assert next(streams[0]) == 0
    deploy(Tool, "new")
    assert (tool.label, tool.add(), idle.label) == ("new", 1, "new")
    assert database.execute("select 2").fetchone() == (2,)
    with ThreadPoolExecutor() as threads:  # This needs a second burst to the old worker.
        assert list(threads.map(list, streams)) == [[1, 2], list(range(300))]
    eventually(lambda: is_gone(old))
    assert pickle.loads(pickle.dumps(tool)).add() == 2


def test_a_running_call_may_still_open_a_stream(deploy, follow, gate):
    deploy(Tool, "old")
    open_stream = lambda tool, path: tool.hold(path) and iter([tool.label] * 2)  # noqa: E731
    answer = in_thread((tool := follow()).apply, open_stream, gate.getsockname())
    with gate.accept()[0]:
        deploy(Tool, "new")
        assert tool.label == "new"
    assert list(answer.result(PATIENCE)) == ["old"] * 2


def test_a_stateful_object_reports_that_it_starts_afresh(deploy, follow):
    deploy(Tool, "old", stateful=True)
    (tool := follow()).add()
    deploy(Tool, "new", stateful=True)
    with pytest.raises(nnburst.StateLostError):
        tool.add()
    assert tool.add() == 1


def test_a_failed_building_changes_nothing(deploy, follow, driver, name):
    deploy(Tool, "old")
    (tool := follow()).add()
    with pytest.raises(nnburst.InvalidArgumentError, match="ZeroDivisionError"):
        deploy(lambda: 1 / 0)
    assert (tool.add(), deploy(Tool, "old"), tool.add()) == (2, 1, 3)
    assert driver.model(name)["version"] == 1


def test_each_object_that_you_have_is_a_new_version(deploy, follow):
    for version, value in enumerate(([1], [2]), 1):
        assert deploy(partial(lambda given: lambda: given, value)()) == version
        assert follow()[0] == version


def test_unpublishing_and_other_kinds(deploy, follow, driver, name, saved):
    deploy(call_timeout=0.3)
    tool = follow()
    stream = tool.numbers(2)
    nnburst.unpublish(name, address=driver.address)
    with pytest.raises(nnburst.InvalidArgumentError, match="has changed"):
        tool.add()
    assert list(stream) == [0, 1]
    nnburst.publish(name, saved(onnx_models.relu()), address=driver.address)
    with pytest.raises(nnburst.InvalidArgumentError, match="no Python object"):
        tool.add()
    deploy(call_timeout=0.3)
    assert tool.add() == 1
    with pytest.raises(nnburst.MissedDeadlineError):
        tool.apply(lambda _: time.sleep(0.6))


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((), {}, "needs either"),
        ((Tool,), {}, "factory="),
        (("a.onnx",), {"factory": Tool}, "needs either"),
        (("a.onnx",), {"batched": ["x"]}, "no batched for a model's file"),
        ((), {"factory": Tool, "state": {"a": "b"}}, "no state with a factory"),
        ((), {"factory": Tool, "keep": 5}, "no keep with a factory"),
        ((), {"factory": Tool, "batch": 5}, "no batch with a factory"),
    ],
)
def test_what_cannot_be_honoured_is_refused(driver, arguments, keywords, message):
    with pytest.raises(nnburst.InvalidArgumentError, match=message):
        nnburst.publish("refused", *arguments, address=driver.address, **keywords)


@pytest.mark.parametrize("flag", [["--factory"], []])
def test_the_command_takes_a_factory(deploy, follow, driver, name, flag):
    words = *flag, "tests.support.objects:Tool", "--args", json.dumps(["told"])
    result = cli(
        "publish", name, *words, "--batched", "double=rows", "--address", driver.address, cwd=ROOT
    )
    assert (result.stdout, follow().label) == (f"{name} is at version 1\n", "told")
    assert driver.model(name)["options"] == {"max_batch": 32}


def test_the_command_prefers_a_served_name_to_a_factory(start_driver, saved):
    driver = start_driver(f"resnet:v1={saved(onnx_models.relu())}")
    result = cli("publish", "latest", "resnet:v1", "--address", driver.address)
    assert result.stdout == "latest is at version 1\n"


def test_a_name_finds_what_another_caller_shares(share, follow, deploy, driver, name):
    with pytest.raises(nnburst.InvalidArgumentError, match=name):
        follow()
    owner = share(name=name, replicas=2, stateful=False)
    finder, pids = (
        follow(),
        {row["worker_pid"] for row in driver.status()["models"] if row["name"] == name},
    )
    nnburst.release(owner)
    assert finder.pid in pids and len(finder.__nnburst_target__.handle.callers) == 2
    kill(psutil.Process(finder.pid))
    assert finder.echo(1) == 1 and driver.model(name)
    deploy(Tool, "published")
    assert finder.label == "published"
    with pytest.raises(nnburst.InvalidArgumentError, match="concurrency needs a factory"):
        follow(concurrency=2)


def state(value):
    return {"a": np.full(100_000, value, np.float32), "b": np.full(3, value), "step": value}


@pytest.mark.parametrize("keywords", [{}, {"concurrency": 3}, {"replicas": 2}], ids=str)
def test_an_update_comes_between_calls_on_every_replica(
    deploy, follow, update, keywords, driver, name
):
    deploy(Weights, stateful=False, **keywords)
    weights, latest, stop = follow(), [0], threading.Event()
    pids = {row["worker_pid"] for row in driver.status()["models"] if row["name"] == name}

    def call(way):
        while not stop.is_set():
            least, (found,) = latest[0], set(way())
            assert found >= least

    ways = [weights.values, weights.values_lazily, lambda: asyncio.run(weights.values_later())]
    with ThreadPoolExecutor() as threads:
        callers = threads.map(call, ways)
        try:
            for step in range(1, 30):
                assert update(state(step)) == step + 1
                latest[0] = step
        finally:
            stop.set()
        list(callers)
    assert weights.pid in pids and driver.model(name)["version"] == 30
    for pid in pids:
        kill(psutil.Process(pid))
    assert weights.values() == [29] * 3


def test_a_refused_state_changes_nothing(deploy, follow, update):
    deploy(Weights, replicas=2)
    update(state(1))
    with pytest.raises(nnburst.InvalidArgumentError, match="KeyError"):
        update({"a": np.zeros(1), "b": np.zeros(1)})
    assert (follow().values(), update(state(2))) == ([1] * 3, 3)
    deploy(Tool)
    with pytest.raises(nnburst.InvalidArgumentError, match="a Tool, has no load_state_dict"):
        update(state(1))


def test_an_update_that_times_out_never_happens(deploy, follow, driver, name, gate):
    deploy(Weights)
    with busy(weights := follow(), gate), pytest.raises(nnburst.MissedDeadlineError, match="busy"):
        nnburst.update(name, state(1), address=driver.address, timeout=0.3)
    assert (weights.values(), driver.model(name)["version"]) == ([0] * 3, 1)


def test_an_update_waits_for_a_stream_and_for_a_bulk_call(deploy, follow, update, gate):
    deploy(Weights, batched=["add_step"], max_batch=2)
    weights, _ = follow(), follow()
    stream = weights.values_lazily()
    assert next(stream) == 0
    update(state(1))
    assert list(stream) == [0, 0]
    answer = in_thread(weights.add_step, [0] * 9, gate.getsockname())
    with gate.accept()[0]:
        updating = in_thread(update, state(2))
        with pytest.raises(TimeoutError):
            updating.result(0.2)
    gate.settimeout(0.05)
    while not answer.done():
        with suppress(TimeoutError):
            gate.accept()[0].close()
    assert (answer.result(), updating.result(PATIENCE), weights.values()) == ([1] * 9, 3, [2] * 3)


def test_an_unloaded_object_comes_back_with_its_updates(deploy, follow, update, driver, name):
    deploy(Weights, stateful=False, idle_unload=0.3)
    weights = follow()
    for step in 1, 2:
        eventually(lambda: driver.model(name)["state"] == "unloaded")
        update(state(step))
    eventually(lambda: driver.model(name)["state"] == "unloaded")
    assert weights.values() == [2] * 3
    assert (deploy(Weights, stateful=False), weights.values()) == (4, [0] * 3)


def test_a_shared_object_is_updated_by_its_name(share, update, name, start_driver):
    driver = start_driver()
    weights = share(Weights, on=driver, name=name, stateful=False, replicas=2)
    assert [update(state(step), on=driver) for step in (1, 2)] == [2, 3]
    for row in driver.status()["models"]:
        assert weights.values() == [2] * 3
        kill(psutil.Process(row["worker_pid"]))
    driver.kill()
    driver.start()
    with pytest.raises(nnburst.StateLostError):
        weights.values()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_module_takes_a_learners_state(deploy, follow, update, device, driver, name):
    torch = need_module("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def build():
        layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
        network = torch.nn.Sequential(*layers).eval().to(device)
        network.register_buffer("half_", torch.rand(2).bfloat16())
        return network

    deploy(build, batched=["forward"])
    policy, learner, x = follow(), build(), torch.rand(1, 3, device=device)

    def check():
        torch.testing.assert_close(policy(x), learner(x).cpu())

    update(learner.state_dict())
    check()
    other = build().state_dict()
    for bad, message in (
        ({"0.weights": x}, "no weight '0.weights'"),
        ({"2.bias": x}, r"has the shape \(2,\), not \(1, 3\)"),
        ({"2.bias": torch.ones(2).double()}, "is float32, not float64"),
    ):
        with pytest.raises(nnburst.InvalidArgumentError, match=message):
            update(other | bad)
    check()
    for key in itertools.islice(itertools.cycle(["0.bias", "2.bias"]), 5):
        learner.state_dict()[key].add_(1)
        update({key: learner.state_dict()[key].cpu().numpy()})
    check()
    kill(driver.worker(name))
    check()


def test_states_take_bounded_memory_and_go_with_the_name(start_driver, deploy, update, name):
    def states():
        links = descriptors(driver.process).values()
        return [link for link in links if link.startswith("/dev/shm/nnburst-version-")]

    deploy(Weights, on=(driver := start_driver()))
    for step in range(10):
        update(state(step), on=driver)
    (folder,) = eventually(states)
    assert len([entry for entry in os.listdir(folder) if not entry.startswith(".")]) == 2
    nnburst.unpublish(name, address=driver.address)
    eventually(lambda: not os.path.exists(folder))
