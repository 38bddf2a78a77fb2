"""Priority and preference."""

import numpy as np
import pytest

from nnburst import hal
from nnburst_shared.channel.polling import is_available
from tests.support.puppet import HOLD
from tests.support.waiting import PATIENCE, eventually, in_thread


@pytest.mark.parametrize("max_batch", [1, 2])
@pytest.mark.parametrize("polling", ["0", "1"])
def test_waiting_requests_run_in_order_of_priority(
    start_driver, puppet, monkeypatch, max_batch, polling
):
    monkeypatch.setenv("NNBURST_POLLING", polling)
    script, finished = puppet(has_rows=True), []
    rows = np.tile(HOLD, (2, 1))
    with hal.connect(start_driver("--threads=1").address) as connection:

        def start(priority):
            prepared = connection.device().prepare_model(
                script.path, priority=priority, max_batch=max_batch
            )
            burst = prepared.configure_execution_burst()
            running = in_thread(burst.execute, hal.Request([rows], [np.empty_like(rows)]))
            running.add_done_callback(lambda _: finished.append(priority))
            eventually(burst._transport._request_word.read)

        start(hal.Priority.LOW)
        with script.held():
            for priority in hal.Priority:
                start(priority)
        for count in 1, 2, 3:
            with script.held():
                eventually(lambda count=count: len(finished) == count)
        eventually(lambda: len(finished) == 4, PATIENCE)
    assert finished == [hal.Priority.LOW, *reversed(hal.Priority)]


@pytest.mark.parametrize("preference", hal.ExecutionPreference)
def test_low_power_never_polls(driver, puppet, preference):
    with hal.connect(driver.address) as connection:
        prepared = connection.device().prepare_model(puppet().path, preference=preference)
        burst, y = prepared.configure_execution_burst(), np.empty(4, np.float32)
        burst.execute(hal.Request([np.ones(4, np.float32)], [y, None]))
        assert y[0] == 2
        assert burst._transport._polling == (is_available() and preference != preference.LOW_POWER)
