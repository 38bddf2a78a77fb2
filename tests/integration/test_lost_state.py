"""State never starts afresh in silence: after a fork, a pickle, a crash or a cancellation."""

import asyncio
import json
import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import nnburst
from nnburst import hal
from nnburst_shared.channel.caller import Caller
from nnburst_shared.system.background import BackgroundJob
from tests.support import onnx_models as models
from tests.support import sequence_models as sequences
from tests.support.drivers import kill
from tests.support.waiting import PATIENCE
from tests.support.ways import WAYS, caller

TOTAL = {"next_total": "total"}
ONE, ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)
LOST = "lost"


def outcomes(run, x, count):
    def outcome():
        try:
            return run(x).item()
        except nnburst.StateLostError:
            return LOST

    return [outcome() for _ in range(count)]


def in_child(original, use):
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    (child := context.Process(target=lambda: answers.put(use(original)))).start()
    try:
        return answers.get(timeout=PATIENCE)
    finally:
        child.join(PATIENCE)


def in_pickle(original, use):
    with pickle.loads(pickle.dumps(original)) as copy:
        return use(copy)


copies = pytest.mark.parametrize("in_copy", [in_child, in_pickle])


def runner(session):
    return lambda x: session.run(None, {"x": x})[0]


@pytest.fixture(scope="module")
def series():
    engine = onnxruntime.InferenceSession(sequences.seeded_noise().SerializeToString())
    return outcomes(runner(engine), ZERO, 6)


@pytest.fixture
def load(driver, cleanup):
    """Over one transport, since they share all that is tested here."""
    return lambda *args, **keywords: cleanup.enter_context(
        nnburst.load(*args, address=driver.address, **keywords)
    )


@copies
@pytest.mark.parametrize("transport", ["channel", "grpc"])
def test_a_copy_reports_only_state_that_it_lacks(load, saved, in_copy, transport):
    model = load(saved(sequences.running_sum([1])), state=TOTAL, transport=transport)

    def three(copy, way="run"):
        return outcomes(caller(way, copy), ONE, 3)

    assert in_copy(model, three) == three(model) == [1, 2, 3]
    for way in WAYS:
        assert in_copy(model, lambda copy, way=way: three(copy, way)) == [LOST, 1, 2]
    assert in_copy(model, lambda copy: in_copy(copy, three)) == [LOST, 1, 2]
    assert in_copy(model, lambda copy: copy.reset() or three(copy)) == [1, 2, 3]
    assert three(model) == [4, 5, 6]
    model.reset()
    assert in_copy(model, three) == [1, 2, 3]


@copies
def test_a_loss_that_nobody_has_been_told_goes_with_a_copy(load, saved, driver, in_copy):
    model = load(path := saved(sequences.running_sum([1])), state=TOTAL)
    model.run(ONE)
    kill(driver.worker(path.stem))
    model._resilient.latest(None)
    assert in_copy(model, lambda copy: outcomes(caller("run", copy), ONE, 2)) == [LOST, 1]
    assert outcomes(caller("run", model), ONE, 2) == [LOST, 1]


def test_a_cancelled_task_does_not_swallow_a_loss(load, saved, driver, monkeypatch):
    model = load(path := saved(sequences.running_sum([1])), state=TOTAL, transport="grpc")
    model.run(ONE)
    kill(driver.worker(path.stem))
    jobs, start = [], BackgroundJob.__init__
    monkeypatch.setattr(BackgroundJob, "__init__", lambda *a: (jobs.append(a[0]), start(*a))[1])

    async def cancel_late():
        task = asyncio.create_task(model.run_async(ONE))
        await asyncio.sleep(0)
        assert jobs[0].wait(hal.deadline_after(PATIENCE))  # The loop stands still.
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_late())
    assert outcomes(caller("run", model), ONE, 2) == [LOST, 1]


def test_a_crash_that_restarts_seeded_numbers_is_reported_once(load, saved, driver, series):
    path = saved(sequences.seeded_noise())
    runs = [caller(way, load(path)) for way in WAYS] + [caller("run", load(path, transport="grpc"))]
    unused = caller("run", load(path))
    assert [run(ZERO).item() for run in runs] == series
    kill(driver.worker(path.stem))
    assert unused(ZERO).item() == series[0]
    for run, number in zip(runs, series[1:], strict=False):
        assert outcomes(run, ZERO, 2) == [LOST, number]
    assert outcomes(runs[-1], ZERO, 1) == [LOST]


@copies
def test_a_copy_of_a_seeded_model_goes_on_while_that_lives(load, saved, driver, series, in_copy):
    model = load(path := saved(sequences.seeded_noise()))

    def two(copy):
        return outcomes(caller("run", copy), ZERO, 2)

    assert two(model) + in_copy(model, two) == series[:4]
    kill(driver.worker(path.stem))
    assert in_copy(model, two) == [LOST, series[0]]


def test_a_new_version_of_a_seeded_model_is_no_loss(load, publish, update, name, driver, series):
    publish(sequences.seeded_noise())
    run = caller("bound run", model := load(name))
    assert outcomes(run, ZERO, 2) == series[:2]
    publish(sequences.seeded_noise())
    assert outcomes(run, ZERO, 2) == series[:2]
    update({"w": -ZERO})
    assert outcomes(run, ZERO, 1) == series[:1]
    assert in_pickle(model, lambda copy: outcomes(caller("run", copy), ZERO, 1)) == series[1:2]
    kill(driver.worker(name))
    assert outcomes(run, ZERO, 2) == [LOST, series[0]]


def test_a_dropout_that_drops_nothing_has_nothing_to_lose(load, saved, driver):
    ends = [models.value("x", [1])], [models.value("y", [1])]
    model = load(path := saved(models.build([models.node("Dropout", ["x"], ["y"], seed=1)], *ends)))
    model.run(ONE)
    kill(driver.worker(path.stem))
    assert model.run(ONE)["y"] == 1


@copies
def test_a_seeded_session_has_its_numbers_to_itself(saved, driver, series, in_copy):
    def two(session):
        return outcomes(runner(session), ZERO, 2)

    with nnburst.InferenceSession(saved(sequences.seeded_noise()), address=driver.address) as own:
        assert in_copy(own, two) == two(own) == series[:2]
        assert in_copy(own, two) == [LOST, series[0]]
        assert two(own) == series[2:4]


@pytest.mark.parametrize("first", ["run", "end_profiling"])
def test_a_crash_that_loses_a_profile_is_reported_once(saved, driver, folder, first):
    (options := onnxruntime.SessionOptions()).enable_profiling = True
    options.profile_file_prefix, path = str(folder / "profile"), saved(models.add(1, [1]))
    with nnburst.patch_onnxruntime(address=driver.address):
        run = runner(session := onnxruntime.InferenceSession(path, options))
    run(ONE)
    kill(driver.worker(path.stem))
    with pytest.raises(nnburst.StateLostError, match="profile"):
        run(ONE) if first == "run" else session.end_profiling()
    assert outcomes(run, ONE, 2) == [2, 2]
    events = json.loads(Path(session.end_profiling()).read_text())
    assert sum(event["name"] == "model_run" for event in events) == 2


def test_a_step_that_is_cancelled_as_it_ends_counts_only_if_it_answers(connect, saved, monkeypatch):
    connection, total = connect(), np.zeros(1, np.float32)
    prepared = connection.device().prepare_model(saved(sequences.running_sum([1])), state=TOTAL)
    burst = prepared.configure_execution_burst()
    execution = burst.create_reusable_execution(hal.Request([ONE, None], [total, None]))
    waiter, wait = (Caller, "_exchange") if burst.has_channel else (burst._session.rpc, "call")
    original = getattr(waiter, wait)

    def cancel_after_reply(*arguments):
        reply = original(*arguments)
        burst.cancel()
        return reply

    for steps in 1, 2, 3, 4:
        with monkeypatch.context() as patch:
            patch.setattr(waiter, wait, cancel_after_reply)
            with pytest.raises(nnburst.MissedDeadlineError, match="cancelled"):
                execution.compute()
        for _ in range(3):  # The last is in the native loop.
            execution.compute()
            burst.cancel()  # It has answered, so this does nothing.
        assert total == 3 * steps
