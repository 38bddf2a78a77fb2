"""Driver buffers."""

import numpy as np
import pytest

import nnburst
from nnburst import hal
from tests.support import graphs, onnx_models
from tests.support.drivers import own_shm_entries
from tests.support.graphs import floats, in_place
from tests.support.needs import need_opencl
from tests.support.puppet import FAIL, vector
from tests.support.waiting import eventually

X = np.arange(4, dtype=np.float32)


@pytest.fixture(params=["cpu", "opencl"])
def device(request, connect):
    if request.param == "opencl":
        need_opencl()
    return connect().device(request.param)


def test_a_buffer_joins_two_models_and_stays_on_their_gpu(device, driver, saved):
    path = saved(onnx_models.add(10, [4]))
    first, second = device.prepare_model(graphs.adding(1)), device.prepare_model(path)
    buffer = device.allocate(input_roles=[(second, 0)], output_roles=[(first, 0), (second, 0)])
    assert (buffer.spec.shape, buffer.is_on_device) == ((4,), device.name == "opencl")
    x, y, memory = X.copy(), np.empty(4, np.float32), hal.Memory(16)
    write = first.configure_execution_burst().create_reusable_execution(hal.Request([x], [buffer]))
    read = second.configure_execution_burst()
    for n in range(3):
        x[:] = X + n
        write.compute()
        read.execute(hal.Request([buffer], [y]))
        np.testing.assert_array_equal(y, x + 11)
    read.execute(hal.Request([X], [y]))
    buffer.copy_to(memory)
    np.testing.assert_array_equal(floats(memory), x + 1)
    floats(memory)[:] = 7
    buffer.copy_from(memory)
    other = device.allocate([(second, 0)], [(second, 0)])
    before = driver.model(path.stem)
    second.execute_fenced(in_place(buffer, other)).wait()
    after = driver.model(path.stem)
    moved = sum(after[kind] - before[kind] for kind in ("bytes_copied", "bytes_imported"))
    assert moved == 32  # The request's two tensors, used in place, and nothing to or from the host.
    other.copy_to(memory)
    assert floats(memory).tolist() == [17] * 4


def test_a_buffer_on_the_gpu_also_serves_nodes_on_the_cpu(device):
    b = hal.ModelBuilder()
    y = b.sin(b.relu(b.sin(b.input("x", (4,)))), out=hal.tensor((4,)))
    prepared, memory = device.prepare_model(b.build(y)), hal.Memory(16)
    source, target = (device.allocate([(prepared, 0)], [(prepared, 0)]) for _ in range(2))
    floats(memory)[:] = X
    source.copy_from(memory)
    prepared.execute(in_place(source, target))
    target.copy_to(memory)
    np.testing.assert_allclose(floats(memory), np.sin(np.sin(X)), 1e-5)


def test_a_buffer_holds_nothing_until_a_write_succeeds(connect, puppet):
    device, memory = connect().device(), hal.Memory(16)
    writer, reader = device.prepare_model(puppet().path), device.prepare_model(graphs.adding(1))
    buffer = device.allocate([(reader, 0)], [(writer, 0)])

    def assert_unwritten():
        for read in buffer.copy_to, lambda memory: reader.execute(in_place(buffer, memory)):
            with pytest.raises(nnburst.GeneralFailureError, match="not been written"):
                read(memory)

    assert_unwritten()
    writer.execute(hal.Request([vector(1)], [buffer, None]))
    reader.execute(in_place(buffer, memory))
    assert floats(memory)[0] == 3
    with pytest.raises(nnburst.GeneralFailureError, match="told to fail"):
        writer.execute(hal.Request([FAIL], [buffer, None]))
    assert_unwritten()
    buffer.copy_from(memory)
    with pytest.raises(nnburst.InvalidArgumentError, match="has 16 bytes"):
        buffer.copy_from(hal.Memory(20))
    assert_unwritten()


def test_misuse_in_a_request(connect):
    device, memory = connect().device(), hal.Memory(16)
    prepared, twin = (device.prepare_model(graphs.adding(1)) for _ in range(2))
    buffer, only_input = (
        device.allocate([(prepared, 0)], [(prepared, 0)]),
        device.allocate([(prepared, 0)]),
    )
    buffer.copy_from(memory)
    burst, y = prepared.configure_execution_burst(), bytearray(16)
    for execute, request, message in [
        (burst.execute, hal.Request([X], [only_input]), "not allocated for that role"),
        (twin.execute, hal.Request([buffer], [y]), "not allocated for that role"),
        (burst.execute, hal.Request([buffer], [buffer]), "overlaps"),
        (burst.execute, hal.Request([hal.Argument(0, 0, 16)], [y], [buffer]), "must be 0"),
        (burst.execute, hal.Request([hal.Argument(0, 0, 0, (2, 2))], [y], [buffer]), "of shape"),
    ]:
        with pytest.raises(nnburst.InvalidArgumentError, match=message):
            execute(request)
    with pytest.raises(nnburst.InvalidArgumentError, match=r"shape \(4,\), not \(5,\)"):
        buffer.copy_from(memory, [5])


def test_a_released_buffer_is_gone(connect, driver):
    device = connect().device()
    prepared = device.prepare_model(graphs.adding(1))
    burst, memory = prepared.configure_execution_burst(), hal.Memory(16)
    memory.keep(burst.cache_memory(memory))
    before = own_shm_entries(driver.process)
    buffer = device.allocate(output_roles=[(prepared, 0)])
    execution = burst.create_reusable_execution(in_place(memory, buffer))
    execution.compute()
    buffer.close()

    def is_refused():
        try:
            execution.compute()
        except nnburst.InvalidArgumentError as error:
            return "no driver buffer" in str(error)

    eventually(is_refused)
    eventually(lambda: own_shm_entries(driver.process) <= before)


def test_bad_allocations(connect, puppet, saved):
    connection = connect()
    device = connection.device()
    four, five, any_ = (device.prepare_model(graphs.adding(1, (n,))) for n in (4, 5, -1))
    whole = device.prepare_model(saved(onnx_models.unary("Abs", [4], "int32")))
    elsewhere = connection.device("puppet-gpu").prepare_model(puppet().path)
    for roles, dimensions, message in [
        ([], None, "at least one role"),
        ([(four, 1)], None, "has 1 inputs"),
        ([(four, 0, 0.0)], None, "probability"),
        ([(four, 0), (four, 0)], None, "twice"),
        ([(four, 0), (five, 0)], None, "expects shape"),
        ([(four, 0)], [4, 1], "expects shape"),
        ([(four, 0), (whole, 0)], None, "differ in type"),
        ([(elsewhere, 0)], None, "must all be on 'cpu'"),
        ([(connect().device().prepare_model(graphs.adding(1)), 0)], None, "another connection"),
    ]:
        with pytest.raises(nnburst.InvalidArgumentError, match=message):
            device.allocate(roles, dimensions=dimensions)
    with pytest.raises(nnburst.GeneralFailureError, match="give its dimensions"):
        device.allocate([(any_, 0)])
    with pytest.raises(nnburst.ResourceExhaustedError):
        device.allocate([(any_, 0)], dimensions=[1 << 40])
    assert device.allocate([(any_, 0)], dimensions=[9]).spec.shape == (9,)
