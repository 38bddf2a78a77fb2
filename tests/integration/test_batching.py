"""Requests of many clients that run as one."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.puppet import CRASH, FAIL, HOLD_UNCANCELLABLY, vector
from tests.support.waiting import eventually, in_thread


@pytest.fixture
def queued(driver, puppet, cleanup):
    """Runs inputs, each from a client of its own, after all have queued behind a held call."""
    shared = puppet(has_rows=True)

    def client(x):
        # With all cores for one execution, one batch runs at a time.
        options = {"max_batch": 4, "threads": os.cpu_count(), "address": driver.address}
        call = cleanup.enter_context(nnburst.load(shared.path, **options)).bind(x.shape)
        call.inputs["x"][...] = 0
        call.run()
        call.inputs["x"] = x
        return call

    def run(*inputs, timeouts=()):
        blocker, calls = client(HOLD_UNCANCELLABLY[None]), [client(x) for x in inputs]
        blocker.start()
        with shared.held():
            answers = []
            for index, call in enumerate(calls):
                caller = call._workspace.link.burst._transport
                posted = caller._request_word.read()
                answers.append(in_thread(call.run, 0.05 if index in timeouts else None))
                eventually(lambda c=caller, p=posted: c._request_word.read() > p)
            for index in timeouts:
                answers[index].exception()
        blocker.wait()
        results = [
            answer.exception() or call.outputs["y"].tolist()
            for answer, call in zip(answers, calls, strict=True)
        ]
        sizes = driver.model(shared.name)["batch_sizes"]
        return results, {size: count for size, count in sizes.items() if size > 1}

    return run


def rows(*firsts):
    return np.stack([vector(first) for first in firsts])


def test_waiting_requests_run_together_up_to_max_batch(queued):
    inputs = [rows(number) for number in range(6)]
    assert queued(*inputs) == ([(x + 1).tolist() for x in inputs], {4: 1, 2: 1})


def test_each_gets_its_own_rows_and_only_equal_shapes_mix(queued):
    inputs = rows(1, 2), np.ones((1, 7), np.float32), rows(3), rows(*range(9)), rows(4)
    assert queued(*inputs) == ([(x + 1).tolist() for x in inputs], {3: 1})


def test_a_missed_deadline_is_one_callers_own(queued):
    (first, late, last), sizes = queued(rows(1), rows(2), rows(3), timeouts=[1])
    assert isinstance(late, nnburst.MissedDeadlineError)
    assert (first[0][0], last[0][0], sizes) == (2, 4, {2: 1})


@pytest.mark.parametrize(
    ("bad", "error"), [(FAIL, nnburst.GeneralFailureError), (CRASH, nnburst.DeadObjectError)]
)
def test_one_bad_request_does_not_fail_its_neighbours(queued, bad, error):
    (first, failed, last), _ = queued(rows(1), bad[None], rows(3))
    assert isinstance(failed, error)
    assert (first[0][0], last[0][0]) == (2, 4)


def test_lone_caller_runs_at_once_and_many_are_all_answered(load, saved, driver):
    path = saved(models.add(1, ["n", 3]))
    model = load(path, max_batch=8)
    assert model.run([[1, 2, 3]], timeout=20)["y"].tolist() == [[2, 3, 4]]

    def call_often(thread):
        for step in range(50):
            x = np.full((step % 4, 3), 100 * thread + step, np.float32)
            np.testing.assert_array_equal(model.run(x, timeout=20)["y"], x + 1)

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(call_often, range(12)))
    row = driver.model(path.stem)
    assert sum(size * count for size, count in row["batch_sizes"].items()) == 601
    assert row["executions"] == 601
    worker = driver.worker(path.stem)
    model.close()
    eventually(lambda: not driver.model(path.stem))
    eventually(lambda: not worker.is_running() or worker.num_threads() <= 5 + os.cpu_count())


def test_model_whose_outputs_do_not_keep_the_rows_still_answers_rightly(load):
    twice = models.unary("Concat", ["n"], result_shape=["m"], axis=0)
    twice.graph.node[0].input.append("x")
    model = load(twice, max_batch=8)
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda n: model.run([n])["y"].tolist(), range(200))
    assert list(results) == [[n, n] for n in range(200)]
