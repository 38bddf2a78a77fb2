"""`nnburst.hal` against a real driver."""

import gc
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import nnburst
from nnburst import hal
from tests.support import onnx_models as models
from tests.support.drivers import kill, mapped_pools, shm_entries, suspended
from tests.support.puppet import FAIL, HOLD, seen, vector
from tests.support.waiting import eventually, in_thread

X = np.linspace(-1, 1, 64, dtype=np.float32)
Y = np.maximum(X, 0)
HINTS = {"hints": [(0x10001, b"fast")], "extension_name_to_prefix": [("org.nnburst.test", 1)]}


@pytest.fixture
def relu_path(saved):
    return saved(models.relu())


@pytest.fixture
def relu(connect, relu_path):
    return connect().device("cpu").prepare_model(relu_path)


@pytest.fixture
def worker(relu, relu_path, driver):
    return driver.worker(relu_path.stem)


def in_pool(memory, offset=0):
    memory.array(64, np.float32, offset)[...] = X
    return hal.Request(
        [hal.Argument(0, offset, 256)], [hal.Argument(0, offset + 256, 256)], [memory]
    )


def test_device_describes_itself(connect):
    connection = connect()
    device = connection.device("cpu")
    assert "cpu" in connection.device_names
    assert (device.type, device.interface_version, device.feature_level) == (
        hal.DeviceType.CPU,
        4,
        8,
    )
    assert nnburst.__version__ in device.version_string
    assert device.capabilities.operand_performance[3].exec_time == 1


def test_private_memory_is_relocated_on_every_path(relu):
    burst = relu.configure_execution_burst()

    def reusable(request):
        return burst.create_reusable_execution(request).compute()

    for execute in burst.execute, relu.execute, reusable:
        strided, raw = np.zeros(128, np.float32), bytearray(256)
        shapes, timing = execute(hal.Request([np.repeat(X, 2)[::2]], [strided[::2]]))
        execute(hal.Request([X.tobytes()], [raw]))
        assert (shapes, timing) == ((hal.OutputShape((64,), True, 256),), (-1, -1))
        assert raw == strided[::2].tobytes() == Y.tobytes()
        assert not strided[1::2].any()


def test_reusable_execution_reads_its_inputs_anew(relu):
    x, y = X.copy(), np.empty_like(X)
    execution = relu.configure_execution_burst().create_reusable_execution(hal.Request([x], [y]))
    for step in range(3):
        x[...] = step
        execution.compute()
        assert (y == step).all()


def test_misaligned_memory_is_copied_and_aligned_imported(relu, relu_path, driver):
    burst, memory = relu.configure_execution_burst(), hal.Memory(1024)
    for offset, expected in (1, (0, 512)), (4, (512, 512)):
        burst.execute(in_pool(memory, offset))
        np.testing.assert_array_equal(memory.array(64, np.float32, offset + 256), Y)
        row = driver.model(relu_path.stem)
        assert (row["bytes_imported"], row["bytes_copied"]) == expected


def test_callers_own_shared_memory_stays_theirs(relu, cleanup):
    own = SharedMemory(create=True, size=512)
    cleanup.callback(own.unlink)  # Fails if anything else has unlinked it.
    cleanup.callback(own.close)
    with hal.Memory(own) as memory:
        relu.configure_execution_burst().execute(in_pool(memory))
    assert bytes(own.buf[256:]) == Y.tobytes()


def test_timing(relu):
    burst = relu.configure_execution_burst()
    for execute in burst.execute, burst.execute, relu.execute:
        _, timing = execute(hal.Request([X], [np.empty_like(X)]), measure=True)
        assert 0 < timing.time_on_device_ns <= timing.time_in_driver_ns


def test_deadlines(relu):
    burst, request = relu.configure_execution_burst(), hal.Request([X], [np.empty_like(X)])
    for execute in burst.execute, relu.execute:
        with pytest.raises(TimeoutError) as caught:
            execute(request, deadline=hal.deadline_after(0))
        assert caught.value.status == hal.ErrorStatus.MISSED_DEADLINE_PERSISTENT
        for times in {"deadline": -2}, {"loop_timeout": -2}:
            with pytest.raises(nnburst.InvalidArgumentError):
                execute(request, **times)
        for deadline in -1, 2**63 - 1:
            execute(request, deadline=deadline)


def test_too_small_output_is_reported_with_its_shape(connect, saved):
    prepared = connect().device().prepare_model(saved(models.counting()))
    for execute in prepared.configure_execution_burst().execute, prepared.execute:
        room, twice = np.full(4, -1), np.array(-1)
        with pytest.raises(nnburst.OutputInsufficientSizeError, match="needs 40 bytes") as caught:
            execute(hal.Request([np.array(5)], [room, twice]), measure=True)
        assert caught.value.output_shapes == (((5,), False, 40), ((), True, 8))
        assert (room.tolist(), twice) == ([-1] * 4, -1)
        shapes, _ = execute(hal.Request([np.array(2)], [room, twice]))
        assert (shapes[0].dimensions, room.tolist(), twice) == ((2,), [0, 1, -1, -1], 4)


def test_padding_is_no_capacity(connect, saved):
    burst = connect().device().prepare_model(saved(models.counting())).configure_execution_burst()
    output = hal.Argument(0, 0, 39, padding=1)
    with pytest.raises(nnburst.OutputInsufficientSizeError):
        burst.execute(hal.Request([np.array(5)], [output, None], [hal.Memory(64)]))


def test_only_a_held_pool_stays_mapped(relu, worker):
    burst, memory = relu.configure_execution_burst(), hal.Memory(512)
    burst.execute(in_pool(memory))
    eventually(lambda: memory.name not in mapped_pools(worker))

    hold = burst.cache_memory(memory)
    second = burst.cache_memory(memory)
    assert second is hold
    del hold
    burst.execute(in_pool(memory))
    assert memory.name in mapped_pools(worker)
    token = second.token
    del second
    eventually(lambda: memory.name not in mapped_pools(worker))
    assert burst.cache_memory(memory).token > token


def test_reusable_execution_keeps_its_holds(relu, worker):
    burst, memory = relu.configure_execution_burst(), hal.Memory(512)
    name, hold = memory.name, burst.cache_memory(memory)
    execution = burst.create_reusable_execution(in_pool(memory))
    del hold, memory, burst
    execution.compute()
    assert name in mapped_pools(worker)
    del execution
    eventually(lambda: name not in mapped_pools(worker) | shm_entries())


@pytest.mark.parametrize("how", ["close", "drop"])
def test_freeing_memory_releases_it_in_every_burst(relu, worker, how):
    bursts, memory = [relu.configure_execution_burst() for _ in range(2)], hal.Memory(512)
    name = memory.name
    for burst in bursts:
        memory.keep(burst.cache_memory(memory))
        burst.execute(in_pool(memory))
    assert name in mapped_pools(worker)
    if how == "close":
        memory.close()
    else:
        del memory
    eventually(lambda: name not in mapped_pools(worker) | shm_entries())


def test_finaliser_releases_in_the_middle_of_another_call(relu, worker):
    burst, names = relu.configure_execution_burst(), set()
    thresholds = gc.get_threshold()
    try:
        for step in range(1, 60):
            memory = hal.Memory(512)
            memory.keep(burst.cache_memory(memory))
            burst.execute(in_pool(memory))
            names.add(memory.name)
            gc.collect(0)
            garbage = [memory]
            garbage.append(garbage)
            del memory, garbage
            gc.set_threshold(step)  # The collector strikes at another point of the call each time.
            y = np.empty_like(X)
            burst.execute(hal.Request([X], [y]))
            gc.set_threshold(*thresholds)
            np.testing.assert_array_equal(y, Y)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    eventually(lambda: not names & mapped_pools(worker))


def test_releases_neither_block_on_a_stopped_daemon_nor_get_lost(relu, worker, driver):
    burst, pools = relu.configure_execution_burst(), []
    for _ in range(400):  # More notices than the socket holds.
        pools.append(memory := hal.Memory(512))
        memory.keep(burst.cache_memory(memory))
        burst.execute(in_pool(memory))
    names = {memory.name for memory in pools}
    with suspended(driver.process):
        for memory in pools:
            memory.close()
    eventually(lambda: not names & mapped_pools(worker))


def test_one_execution_in_flight_and_release_during_it(connect, puppet):
    slow = puppet()
    burst = connect().device().prepare_model(slow.path).configure_execution_burst()
    memory, y = hal.Memory(16), np.zeros(4, np.float32)
    memory.keep(burst.cache_memory(memory))
    memory.array(4, np.float32)[...] = HOLD
    second = hal.Request([vector(5)], [np.zeros(4, np.float32), None])
    reusable = burst.create_reusable_execution(second)
    first = in_thread(burst.execute, hal.Request([hal.Argument(0, 0, 16)], [y, None], [memory]))
    with slow.held():
        for call in lambda: burst.execute(second), reusable.compute:
            with pytest.raises(nnburst.GeneralFailureError, match="in flight"):
                call()
        memory.close()
    first.result()
    reusable.compute()
    assert (y.tolist(), second.outputs[0][0]) == ((HOLD + 1).tolist(), 6)


def test_failure_copies_nothing_back_and_frees_the_burst(connect, puppet):
    burst = connect().device().prepare_model(puppet().path).configure_execution_burst()
    y = np.zeros(4, np.float32)
    burst.execute(hal.Request([vector(1)], [np.empty_like(y), None]))
    with pytest.raises(nnburst.GeneralFailureError, match="told to fail"):
        burst.execute(hal.Request([FAIL], [y, None]))
    assert not y.any()
    burst.execute(hal.Request([vector(1)], [y, None]))
    assert y[0] == 2


def test_burst_outlives_its_prepared_model_but_not_its_worker(relu, worker):
    burst, request = relu.configure_execution_burst(), hal.Request([X], [np.empty_like(X)])
    relu.close()
    burst.execute(request)
    kill(worker)
    for _ in range(2):
        with pytest.raises(nnburst.DeadObjectError) as caught:
            burst.execute(request)
        assert caught.value.status == hal.ErrorStatus.DEAD_OBJECT


def test_prepared_model_dies_with_its_worker(relu, worker):
    kill(worker)
    with pytest.raises(nnburst.DeadObjectError):
        relu.execute(hal.Request([X], [np.empty_like(X)]))
    with pytest.raises(nnburst.DeadObjectError):
        relu.configure_execution_burst()


@pytest.mark.parametrize(("offered", "ceiling"), [(5, 8), (6, 8), (7, 8), (8, 7), (8, 5), (8, 8)])
def test_hints_reach_the_backend_only_at_level_8(
    connect, start_driver, driver, puppet, offered, ceiling
):
    on = driver if offered == 8 else start_driver(f"--feature-level={offered}")
    device = connect(on, feature_level=ceiling).device()
    prepared = device.prepare_model(puppet().path, **HINTS)
    burst = prepared.configure_execution_burst()
    assert device.feature_level == burst.feature_level == min(offered, ceiling)
    expected = [[0x10001, "fast"]] if device.feature_level == 8 else []
    for execute in burst.execute, prepared.execute:
        room = np.zeros(999, np.uint8)
        execute(hal.Request([vector(0)], [None, room]), loop_timeout=10**12, **HINTS)
        found = seen(room)
        assert found["hints"] == found["compilation_hints"] == expected
        assert len(found["prefixes"]) == len(expected)
        assert found["loop_timeout"] == 15 * 10**9
