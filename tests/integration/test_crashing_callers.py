"""Callers that keep crashing a worker, beside callers that do not."""

import platform
import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

import nnburst
from tests.support import onnx_models as models
from tests.support.open_inference import infer
from tests.support.puppet import CRASH, vector
from tests.support.waiting import eventually, in_thread


def test_a_client_that_keeps_crashing_waits_and_others_do_not(driver, puppet):
    shared = puppet()
    with ExitStack() as stack:
        bad, good = (
            stack.enter_context(nnburst.load(shared.path, address=driver.address)) for _ in "ab"
        )
        for _ in range(4):
            with pytest.raises(nnburst.DeadObjectError, match="twice"):
                bad.run(CRASH)
        assert good.run(vector(1))["y"][0] == 2
        with pytest.raises(nnburst.MissedDeadlineError):
            bad.run(CRASH, timeout=0.05)
        assert bad.run(vector(2))["y"][0] == 3
        row = driver.model(shared.name)
        assert row["restarts"] == 8 and "under a call of client" in row["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["channel", "grpc", "batched", "open inference"])
def test_three_clients_that_crash_the_worker_fail_none_of_six_others(start_driver, saved, way):
    if platform.machine() != "x86_64":
        pytest.skip("only x86 traps when a division overflows")
    x, y = (models.value(name, ["n"], "int32") for name in "xy")
    path = saved(models.build([models.node("Div", ["x", "d"], ["y"])], [x], [y], d=np.int32(-1)))
    own, done, crashes = start_driver(path), threading.Event(), []

    def keep_calling(number):
        keywords = {"max_batch": 4} if way == "batched" else {"transport": way}
        if way == "open inference":
            client = triton.InferenceServerClient(own.address)
        else:
            client = nnburst.load(path, address=own.address, **keywords)
        answers, x = 0, np.int32([number])
        with closing(client):
            while not done.wait(0.002):
                try:
                    y = infer(client, path.stem, x) if way[0] == "o" else client.run(x)["y"]
                except (nnburst.DeadObjectError, InferenceServerException) as error:
                    assert number < 0 and "twice" in str(error), error
                    crashes.append(number)
                else:
                    assert y == -x  # In a batch the engine may divide without trapping.
                    answers += 1
        return answers

    callers = [in_thread(keep_calling, number) for number in [*range(6), *[-(2**31)] * 3]]
    try:
        eventually(lambda: len(crashes) >= 9 or any(caller.done() for caller in callers), 90)
    finally:
        done.set()
    assert all([caller.result() for caller in callers][:6])
