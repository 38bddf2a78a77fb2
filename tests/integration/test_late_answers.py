"""A handler may answer a call later, and from another thread."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import PLUGIN
from tests.support.puppet import FAIL, HOLD, HOLD_UNCANCELLABLY, vector
from tests.support.waiting import eventually, in_thread

HANDLER = Path(__file__).parents[1] / "support/late_handler.py"


@pytest.fixture
def late(start_driver, folder):
    """A driver with one executor."""

    def start(*arguments):
        (folder / "sitecustomize.py").write_text(HANDLER.read_text())
        prefix = ["env", f"PYTHONPATH={folder}:{PLUGIN}"]
        return start_driver("--threads=1", *arguments, prefix=prefix)

    return start


def test_calls_wait_together_and_hold_up_no_other(late, load, puppet):
    driver, shared = late(), puppet()
    clients = [load(shared.path, on=driver) for _ in range(4)]
    with ExitStack() as gates:
        answers = [in_thread(client.run, HOLD_UNCANCELLABLY) for client in clients[1:]]
        for _ in answers:
            gates.enter_context(shared.held())
        assert clients[0].run(vector(1))["y"][0] == 2
        assert not any(answer.done() for answer in answers)
    assert [answer.result(30)["y"][0] for answer in answers] == [HOLD_UNCANCELLABLY[0] + 1] * 3
    assert [client.run(vector(2))["y"][0] for client in clients] == [3] * 4


def test_failure_cancellation_and_departure(late, load, puppet):
    driver, shared = late(), puppet()
    model, leaving = (load(shared.path, on=driver) for _ in range(2))
    with pytest.raises(nnburst.GeneralFailureError, match="told to fail"):
        model.run(FAIL)
    with pytest.raises(nnburst.MissedDeadlineError):
        model.run(HOLD, timeout=0.2)
    assert model.run(vector(1))["y"][0] == 2
    with pytest.raises(nnburst.MissedDeadlineError):
        leaving.run(HOLD, timeout=0.2)
    leaving.close()
    model.close()
    eventually(lambda: not driver.model(shared.name))


def test_a_call_that_is_never_answered_is_a_hang(late, puppet):
    driver = late("--hang-timeout=1")
    with nnburst.load(puppet().path, address=driver.address) as model:
        with pytest.raises(nnburst.DeadObjectError):
            model.run(HOLD_UNCANCELLABLY)
        assert model.run(vector(1))["y"][0] == 2


@pytest.mark.parametrize("max_batch", [1, 4])
def test_many_callers_each_get_their_own(late, load, saved, max_batch):
    model = load(saved(models.add(1, ["n", 2])), on=late(), max_batch=max_batch)

    def call_often(thread):
        for step in range(100):
            x = np.float32([[thread, step]])
            np.testing.assert_array_equal(model.run(x, timeout=30)["y"], x + 1)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(call_often, range(6)))
