"""Outputs that stay in the driver, as the inputs of a Model's next call."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import nnburst
from nnburst import hal
from nnburst.hal._session import ClientSession
from nnburst_server.backends.onnx_runtime.device_runner import DeviceRunner
from nnburst_server.backends.runner import RunnerOutputs
from nnburst_server.statistics.counters import Counters
from nnburst_server.worker.tensors.carried_state import CarriedState, Step
from nnburst_server.worker.tensors.pairs import find_pairs
from nnburst_shared.contract import limits
from nnburst_shared.contract.types import ExecutionConfig, Interface, TensorSpec
from tests.support import onnx_models as models
from tests.support import sequence_models as sequences
from tests.support.needs import need_module, need_opencl
from tests.support.tflite_models import chain
from tests.support.waiting import eventually
from tests.support.ways import WAYS, caller

TOTAL, CACHE, COUNT = {"next_total": "total"}, {"present.*": "past.*"}, {"next_count": "count"}
ONES = np.ones((1, 3), np.float32)


def total_of(model):
    return model.run(ONES)["y"][0, 0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("max_batch", [1, 4])
def test_state_carries_over_until_reset(load, way, max_batch):
    model = load(sequences.running_sum(), state=TOTAL, max_batch=max_batch)
    run = caller(way, model, (1, 3))
    assert [run(ONES * n)[0, 0] for n in (1, 2, 3, 4)] == [1, 3, 6, 10]
    model.reset()
    assert run(ONES)[0, 0] == 1


def test_state_leaves_the_interface_and_can_be_set_and_read(load):
    model = load(sequences.running_sum(), state=TOTAL)
    sides = model.inputs, model.optional_inputs, model.outputs, model.optional_outputs
    assert [[spec.name for spec in side] for side in sides] == [
        ["x"],
        ["total"],
        ["y"],
        ["next_total"],
    ]
    assert list(model.run(np.ones((5, 3), np.float32))) == ["y"]
    for _ in range(3):
        assert model.run({"x": ONES, "total": 10 * ONES})["y"].tolist() == [[11] * 3]
        assert model.run(ONES, outputs=["next_total"])["next_total"].tolist() == [[12] * 3]
        assert total_of(model) == 13


def test_a_growing_state_needs_no_new_pool_and_shows_in_status(load, saved, driver):
    model, sizes = load(path := saved(sequences.history()), state=CACHE), set()
    for step in range(1, 301):
        assert model.run(np.ones((2, 3), np.float32))["y"].tolist() == [3 * step] * 2
        if step % 100 == 0:
            row = driver.model(path.stem)
            assert (row["streams"], row["state_bytes"]) == (1, 2 * 2 * 3 * step * 4)
            sizes.add(row["shared_memory_bytes"])
    assert len(sizes) == 1
    read = model.run([[5], [6]], outputs=["present.0"])["present.0"]  # It outgrows its room.
    assert read.shape == (2, 901) and read[:, -1].tolist() == [-5, -6]
    assert model.run([[0], [0]])["y"].tolist() == [905, 906]
    other = load(path, state=CACHE)
    other.run([[1]])
    model.close()
    eventually(lambda: driver.model(path.stem)["state_bytes"] == 8)
    assert driver.model(path.stem)["streams"] == 1


def test_a_model_whose_only_output_is_state(load):
    only = sequences.running_sum()
    del only.graph.output[0]
    model = load(only, state=TOTAL)
    assert [model.run(ONES) for _ in range(4)] == [{}] * 4
    assert model.run(ONES, outputs="next_total")["next_total"][0, 0] == 5


def test_state_that_is_an_input_is_not_overwritten_with_it(load):
    x, last = (models.value(name, [3]) for name in ("x", "last"))
    delay = models.build(
        [models.node("Neg", ["last"], ["y"])], [x, last], [x, models.value("y", [3])]
    )
    model = load(delay, state={"x": "last"})
    assert [model.run(ONES[0] * n)["y"][0] for n in (1, 2, 3, 4)] == [0, -1, -2, -3]


@pytest.mark.parametrize("way", WAYS)
def test_a_call_that_fails_leaves_the_state(load, way):
    run = caller(way, load(sequences.slow_counter(), state=COUNT), ())
    assert run(0) == 1
    with pytest.raises(nnburst.InvalidArgumentError):
        run(-1)
    assert run(0) == 2
    with pytest.raises(nnburst.MissedDeadlineError):
        run(10**12, 0.05)
    assert run(0) == 3


def test_only_calls_that_answer_count_however_close_their_deadlines(load):
    model, answered, random = (
        load(sequences.slow_counter(), state=COUNT),
        0,
        np.random.default_rng(0),
    )
    for timeout in [None, *10 ** random.uniform(-4.5, -2, 300), None]:
        try:
            found = model.run(300, timeout=timeout)["y"]
        except nnburst.MissedDeadlineError:
            continue
        answered += 1
        assert found == answered


def test_a_task_that_is_cancelled_after_its_run_leaves_the_state(driver, saved, cleanup):
    path = saved(sequences.slow_counter())
    model = cleanup.enter_context(nnburst.load(path, address=driver.address, state=COUNT))

    async def cancel_late():
        await model.run_async(0)
        task = asyncio.create_task(model.run_async(0))
        await asyncio.sleep(0)
        eventually(lambda: driver.model(path.stem)["executions"] == 2)  # The loop stands still.
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await model.run_async(0)

    assert asyncio.run(cancel_late())["y"] == 2


@pytest.mark.parametrize("max_batch", [1, 8])
def test_threads_that_share_a_stream_lose_no_step(load, max_batch):
    model = load(sequences.running_sum(), state=TOTAL, max_batch=max_batch)
    with ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(total_of, [model] * 300)) == list(range(1, 301))


def test_each_load_starts_afresh(load, saved):
    model = load(path := saved(sequences.running_sum()), state=TOTAL)
    assert [total_of(model), total_of(load(path, state=TOTAL))] == [1, 1]


@pytest.mark.parametrize("way", WAYS)
def test_a_crash_is_reported_once_also_after_a_reset(load, saved, driver, way):
    model = load(path := saved(sequences.running_sum()), state=TOTAL)
    run = caller(way, model, (1, 3))
    for restarts in 1, 2:
        run(ONES)
        model.reset()
        run(ONES)
        driver.worker(path.stem).kill()
        eventually(lambda n=restarts: driver.model(path.stem)["restarts"] == n)
        with pytest.raises(nnburst.StateLostError):
            run(ONES)
        assert [run(ONES)[0, 0] for _ in range(2)] == [1, 2]


def find_it_dead(*_):
    raise nnburst.DeadObjectError("cannot reach the driver")


@pytest.mark.parametrize("way", WAYS)
def test_a_reset_that_finds_the_daemon_dead_still_starts_afresh(load, monkeypatch, way):
    """A worker outlives its daemon for a moment. Here that moment lasts."""
    model = load(sequences.running_sum(), state=TOTAL, max_batch=4)
    run, bound = caller(way, model, (1, 3)), caller("bound run", model, (1, 3))
    monkeypatch.setattr(ClientSession, "reset", find_it_dead)
    for is_first_call_on_a_new_burst in False, True:
        assert [call(ONES)[0, 0] for call in (run, bound) * 5] == list(range(1, 11))
        model.reset()
        first = caller("bound run", model, (1, 3)) if is_first_call_on_a_new_burst else run
        assert [call(ONES)[0, 0] for call in (first, bound, run)] == [1, 2, 3]
        model.reset()
        model.reset()


@pytest.mark.parametrize("is_of_burst", [False, True])
def test_a_burst_dies_with_a_reset_that_finds_the_daemon_dead(
    driver, saved, monkeypatch, is_of_burst
):
    with hal.connect(driver.address) as connection:
        prepared = connection.device().prepare_model(saved(models.add(1)))
        burst, pool = prepared.configure_execution_burst(), hal.Memory(16)
        request = hal.Request([hal.Argument(0, 0, 8, (2,))], [hal.Argument(0, 8, 8)], [pool])
        burst.execute(request)
        monkeypatch.setattr(ClientSession, "reset", find_it_dead)
        for call in (burst if is_of_burst else prepared).reset, lambda: burst.execute(request):
            with pytest.raises(nnburst.DeadObjectError, match="cannot reach"):
                call()
        assert prepared.configure_execution_burst().execute(request).output_shapes


def test_a_first_shape_that_cannot_be_known_must_be_passed(load):
    model = load(sequences.running_sum(state_shape=("batch", "width")), state=TOTAL)
    with pytest.raises(nnburst.InvalidArgumentError, match="pass 'total' as an input"):
        model.run(ONES)
    model.run({"x": ONES, "total": ONES})
    assert total_of(model) == 3


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"presents.*": "past.*"}, "matches none of its outputs, which are 'y'"),
        ({"present.*": "gone.*"}, "no input 'gone.0'"),
        ({"present.*": "past.0"}, r"same number of \*"),
        ({"present.0": "past.0", "present.1": "past.0"}, "would both be 'past.0'"),
        ({"y": "past.0"}, r"types differ: 'y' is float32 of shape \(batch,\)"),
        (["present.0"], "`state` is a dict"),
        ({"present.0": 1}, "`state` is a dict"),
    ],
)
def test_state_that_does_not_fit_is_refused_at_load(driver, saved, state, reason):
    with pytest.raises(nnburst.InvalidArgumentError, match=reason):
        nnburst.load(saved(sequences.history()), address=driver.address, state=state)


def test_state_past_a_limit_is_refused_and_the_earlier_state_stays(monkeypatch):
    monkeypatch.setattr(limits, "STATE_BYTES_PER_CLIENT", 100)
    monkeypatch.setattr(limits, "STATE_BYTES", 150)
    specs = [(TensorSpec(name, np.dtype("u1"), (-1,)),) for name in ("in", "out")]
    interface, counters = Interface(*specs), Counters()
    pairs, step = (
        find_pairs(interface, [("out", "in")], ""),
        Step(memoryview(bytes(8)).cast("I"), 1),
    )
    first, second = (CarriedState(interface, pairs, counters) for _ in range(2))
    first.advance([np.zeros(100, "u1")], step)
    for state, size, reason in (first, 101, "one client's state"), (second, 51, "all the state"):
        with pytest.raises(nnburst.ResourceExhaustedError, match=reason):
            state.advance([np.zeros(size, "u1")], step)
    assert (len(first.values[0]), second.values, counters.state_bytes) == (100, (), 100)


@pytest.mark.parametrize("device", ["cpu", "opencl", "cuda"])
def test_other_devices_and_sessions_of_the_python_module(driver, saved, cleanup, device):
    if device == "opencl":
        need_opencl()
    if device == "cuda" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs ONNX Runtime's CUDA provider")
    options = {"session.set_denormal_as_zero": 1} if device == "cpu" else {}
    keywords = {"address": driver.address, "device": device, "state": CACHE, "options": options}
    model = cleanup.enter_context(nnburst.load(saved(sequences.history()), **keywords))
    assert [model.run([[n, 1]])["y"][0] for n in (1, 2, 3)] == [2, 5, 9]
    assert model.run([[0]], outputs="present.1")["present.1"].tolist() == [[1, 1, 2, 1, 3, 1, 0]]


def test_the_runner_that_keeps_state_on_a_device():
    session = onnxruntime.InferenceSession(sequences.history().SerializeToString())
    outputs = RunnerOutputs(("y",), ("present.0", "present.1"))
    runner = DeviceRunner(session, ("cpu", 0), outputs, ExecutionConfig())
    state = [np.zeros((1, 0), np.float32)] * 2
    for step in 1, 2, 3:
        y, *state = runner.run({"x": ONES, "past.0": state[0], "past.1": state[1]})
        assert (y.tolist(), state[0].shape, state[1].nbytes) == (
            [3 * step],
            (1, 3 * step),
            12 * step,
        )


def test_a_hal_graph(load):
    b = hal.ModelBuilder()
    total = b.add(b.input("x", [1, 3]), b.input("total", [1, 3]), out=hal.tensor([1, 3]))
    model = load(
        b.build({"y": b.abs(total, out=hal.tensor([1, 3])), "next_total": total}), state=TOTAL
    )
    assert [total_of(model) for _ in range(3)] == [1, 2, 3]


def test_executions_without_a_burst(connect, saved):
    prepared = connect().device("cpu").prepare_model(saved(sequences.running_sum()), state=TOTAL)
    with prepared, hal.Memory(128) as memory:
        memory.array((1, 3), np.float32)[...] = 1
        x, y = hal.Argument(0, 0, 12, (1, 3)), hal.Argument(0, 64, 12)
        for total in 1, 2, 3:
            prepared.execute(hal.Request([x, None], [y, None], [memory]))
            assert memory.array(3, np.float32, 64).tolist() == [total] * 3


def test_litert_streams_alone_and_batched(together, folder):
    need_module("ai_edge_litert")
    rows = {"shape": [1, 3], "shapeSignature": [-1, 3]}
    tensors = [{"name": name, **rows} for name in ("x", "total", "next_total", "y")]
    operators = [("ADD", [0, 1], [2]), ("ABS", [2], [3])]
    (path := folder / "sum.tflite").write_bytes(chain(tensors, operators, [0, 1], [2, 3]))

    def client(model, number):
        model.reset()
        assert [model.run(ONES * number)["y"][0, 0] for _ in range(20)][-1] == 20 * number

    assert together(path, client, state=TOTAL)
