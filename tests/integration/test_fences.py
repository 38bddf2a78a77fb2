"""Reusable and fenced executions."""

import pickle

import numpy as np
import pytest

import nnburst
from nnburst import hal
from tests.support import graphs
from tests.support.drivers import client, finish, kill, suspended
from tests.support.graphs import floats, in_place
from tests.support.puppet import CRASH, HOLD, vector
from tests.support.waiting import PATIENCE, in_thread


@pytest.fixture(params=[7, 8])
def connection(request, driver):
    with hal.connect(driver.address, request.param) as connection:
        yield connection


@pytest.fixture
def adder(connection):
    return connection.device().prepare_model(graphs.adding(1))


def soon():
    return hal.deadline_after(PATIENCE)


def puppet_request(x):
    memory = hal.Memory(32)
    floats(memory)[:4] = x
    return hal.Request([hal.Argument(0, 0, 16)], [hal.Argument(0, 16, 16), None], [memory])


def test_a_reusable_execution_reads_its_inputs_anew(adder):
    x, y = np.zeros((2, 4), np.float32)
    execution = adder.create_reusable_execution(hal.Request([x], [y]), measure=True)
    for n in range(3):
        x[:] = n
        shapes, timing = execution.compute()
        assert (y[0], shapes[0].dimensions) == (n + 1, (4,))
        assert 0 <= timing.time_on_device_ns <= timing.time_in_driver_ns
    x[:] = 9
    assert not execution.compute_fenced().is_pending and y[0] == 10


def test_the_driver_keeps_the_request_only_at_level_8(adder, driver):
    before = sum(model["bursts"] for model in driver.status()["models"])
    with adder.create_reusable_execution(in_place(hal.Memory(16), hal.Memory(16))):
        added = sum(model["bursts"] for model in driver.status()["models"]) - before
    assert added == (adder.feature_level == 8)


def test_a_bad_request_is_refused_on_every_path(adder):
    short = hal.Request([bytes(12)], [bytearray(16)])
    for attempt in adder.execute_fenced, lambda r: adder.create_reusable_execution(r).compute():
        with pytest.raises(nnburst.InvalidArgumentError, match="takes 16 bytes"):
            attempt(short)


def test_one_run_at_a_time_and_none_after_a_timeout_is_lost(connection, puppet):
    script = puppet()
    request = puppet_request(HOLD)
    execution = connection.device().prepare_model(script.path).create_reusable_execution(request)
    running = in_thread(execution.compute)
    with script.held():
        for second in execution.compute, execution.compute_fenced:
            with pytest.raises(nnburst.GeneralFailureError, match="in flight"):
                second()
    running.result(PATIENCE)
    with pytest.raises(nnburst.MissedDeadlineError):
        execution.compute(hal.deadline_after(0.2))
    with script.held() as gate:
        assert gate.recv(1) == b""
    floats(request.pools[0])[:4] = vector(5)
    fence = execution.compute_fenced([start := connection.create_fence()])
    with pytest.raises(nnburst.GeneralFailureError, match="in flight"):
        execution.compute()
    start.signal()
    fence.wait(soon())
    execution.compute()
    assert floats(request.pools[0])[4] == 6


def test_a_chain_runs_while_its_client_is_stopped(driver):
    script = """
        import pickle
        from nnburst import hal
        from tests.support.graphs import adding, floats, in_place
        connection = hal.connect(sys.argv[1])
        adders = [connection.device().prepare_model(adding(amount)) for amount in (1, 10)]
        pools = [hal.Memory(16) for _ in range(7)]
        fence = start = connection.create_fence()
        for n in range(6):
            fence = adders[n % 2].execute_fenced(in_place(pools[n], pools[n + 1]), [fence])
        print(pickle.dumps((start, fence)).hex())
        input()
        print(floats(pools[-1])[0])
    """
    with client(script, driver.address) as child:
        start, end = pickle.loads(bytes.fromhex(child.stdout.readline()))
        with suspended(child):
            assert end.is_pending
            start.signal()
            end.wait(soon())
        print(file=child.stdin)
        assert finish(child) == "33.0\n"


def test_both_timings(connection, adder):
    start, request = connection.create_fence(), in_place(hal.Memory(16), hal.Memory(16))
    fence = adder.execute_fenced(request, [start], measure=True)
    with pytest.raises(nnburst.GeneralFailureError, match="pending"):
        fence.execution_info()
    with pytest.raises(nnburst.MissedDeadlineError):
        fence.wait(hal.deadline_after(0.05))
    start.signal()
    fence.wait(soon())
    launched, fenced = fence.execution_info()
    assert 0 <= fenced.time_on_device_ns <= fenced.time_in_driver_ns
    assert launched.time_in_driver_ns - fenced.time_in_driver_ns >= 5e7
    (unmeasured := adder.execute_fenced(request)).wait(soon())
    assert unmeasured.execution_info() == (hal.Timing(), hal.Timing())


def test_an_error_travels_down_a_chain_and_nothing_is_written(connection, adder):
    start, never, target = connection.create_fence(), connection.create_fence(), hal.Memory(16)
    request = in_place(hal.Memory(16), target)
    last = adder.execute_fenced(request, [adder.execute_fenced(request, [never, start])])
    start.signal("the camera is unplugged")
    with pytest.raises(nnburst.GeneralFailureError, match="the camera is unplugged"):
        last.wait(soon())
    assert not floats(target).any()
    with pytest.raises(nnburst.InvalidArgumentError, match="already in error"):
        adder.execute_fenced(request, [start])
    with pytest.raises(nnburst.InvalidArgumentError, match="only the driver signals"):
        last.signal()


def test_nobody_waits_for_a_dead_owner(driver):
    script = """
        import pickle
        connection = nnburst.hal.connect(sys.argv[1])
        print(pickle.dumps(fence := connection.create_fence()).hex())
        input()
    """
    with client(script, driver.address) as child:
        waiting = in_thread(pickle.loads(bytes.fromhex(child.stdout.readline())).wait)
        child.kill()
        assert "without signalling" in str(waiting.exception(PATIENCE))


def test_deadlines_durations_and_crashes_fail_the_fence(connection, puppet):
    script = puppet()
    prepared, never = connection.device().prepare_model(script.path), connection.create_fence()
    with pytest.raises(nnburst.MissedDeadlineError, match="pending"):
        prepared.execute_fenced(puppet_request(1), [never], deadline=hal.deadline_after(0.3)).wait()
    fence = prepared.execute_fenced(puppet_request(HOLD), duration=3 * 10**8)
    with script.held(), pytest.raises(nnburst.MissedDeadlineError):
        fence.wait()
    with pytest.raises(nnburst.GeneralFailureError, match="worker"):
        prepared.execute_fenced(puppet_request(CRASH)).wait(soon())


def test_a_fenced_output_needs_a_known_shape(connection):
    prepared = connection.device().prepare_model(graphs.adding(1, output_shape=(0,)))
    with pytest.raises(nnburst.InvalidArgumentError, match="known shape"):
        prepared.execute_fenced(in_place(hal.Memory(16), hal.Memory(16)))
    with pytest.raises(nnburst.GeneralFailureError, match="burst has no fenced"):
        request = hal.Request([bytes(16)], [bytearray(16)])
        prepared.configure_execution_burst().create_reusable_execution(request).compute_fenced()


def test_a_stopping_driver_ends_waits_and_a_killed_one_too(start_driver):
    for stop in (lambda own: own.stop()), (lambda own: kill(own.processes()[0])):
        own = start_driver()
        with hal.connect(own.address) as connection:
            start, prepared = (
                connection.create_fence(),
                connection.device().prepare_model(graphs.adding(1)),
            )
            fence = prepared.execute_fenced(in_place(hal.Memory(16), hal.Memory(16)), [start])
            waiting = in_thread(fence.wait)
            stop(own)
            assert isinstance(waiting.exception(PATIENCE), nnburst.Error)
