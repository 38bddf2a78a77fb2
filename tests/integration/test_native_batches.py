"""Steps of streams, and batches, once their calls repeat and the C loop runs them."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnburst
from nnburst import hal
from nnburst_shared.channel import polling
from tests.support import onnx_models as models
from tests.support import sequence_models as sequences
from tests.support.needs import need
from tests.support.waiting import eventually
from tests.support.ways import WAYS, caller

TOTAL, COUNT = {"next_total": "total"}, {"next_count": "count"}
ONES = np.ones((1, 3), np.float32)
WARM = 6
"""After this many calls, a request is the loop's."""


@pytest.fixture(autouse=True)
def _built():
    need(polling.is_available(), "the C extensions")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("max_batch", [1, 4])
def test_state_moves_between_the_loop_and_python(load, saved, driver, transport, way, max_batch):
    model = load(path := saved(sequences.running_sum()), state=TOTAL, max_batch=max_batch)
    run = caller(way, model, (1, 3))
    for _ in range(3):
        assert [run(ONES)[0, 0] for _ in range(WARM)] == list(range(1, WARM + 1))
        copied = driver.model(path.stem)["bytes_copied"]
        assert [run(ONES)[0, 0] for _ in range(2)] == [WARM + 1, WARM + 2]
        if polling.is_available() and transport == "channel":  # Python would copy the results.
            assert driver.model(path.stem)["bytes_copied"] == copied
        assert model.run(ONES, outputs="next_total")["next_total"][0, 0] == WARM + 3
        assert [run(ONES)[0, 0] for _ in range(3)] == [WARM + 4, WARM + 5, WARM + 6]
        model.run({"x": ONES, "total": 100 * ONES})
        assert [run(ONES)[0, 0] for _ in range(3)] == [102, 103, 104]
        model.reset()


def test_state_that_changes_its_shape_leaves_the_loop(load):
    model = load(sequences.running_sum(), state=TOTAL)
    model.run(np.zeros((4, 3), np.float32))  # So that the same request has room for both.
    model.reset()
    assert [model.run(ONES)["y"][0, 0] for _ in range(WARM)][-1] == WARM
    for step in 1, 2, 3, 4:  # The total is broadcast to the new rows.
        assert model.run(ONES.repeat(4, 0))["y"].tolist() == [[WARM + step] * 3] * 4


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("x", "error"), [(-1, nnburst.InvalidArgumentError), (10**12, nnburst.MissedDeadlineError)]
)
def test_a_step_that_fails_in_the_loop_leaves_the_state(load, way, x, error):
    run = caller(way, load(sequences.slow_counter(), state=COUNT), ())
    assert [run(0) for _ in range(WARM)][-1] == WARM
    with pytest.raises(error):
        run(x, 0.2)
    assert [run(0) for _ in range(WARM)] == list(range(WARM + 1, 2 * WARM + 1))


def test_a_step_that_is_given_up_after_its_reply_is_undone(load, saved, driver):
    model = load(path := saved(sequences.slow_counter()), state=COUNT)

    async def cancel_late():
        for _ in range(WARM):
            await model.run_async(0)
        task = asyncio.create_task(model.run_async(20_000))
        await asyncio.sleep(0)
        eventually(lambda: driver.model(path.stem)["executions"] == WARM + 1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return [(await model.run_async(0))["y"] for _ in range(3)]

    assert asyncio.run(cancel_late()) == [WARM + 1, WARM + 2, WARM + 3]


def test_a_graph_whose_state_is_its_first_input(load):
    b = hal.ModelBuilder()
    total = b.sub(b.input("total", [1, 3]), b.input("x", [1, 3]), out=hal.tensor([1, 3]))
    outputs = {"next_total": total, "y": b.abs(total, out=hal.tensor([1, 3]))}
    model = load(b.build(outputs), state=TOTAL)
    assert [model.run(ONES)["y"][0, 0] for _ in range(10)] == list(range(1, 11))


def scaled_sum():
    """The state's rows are its second axis, and `scale` has none."""
    state = 2, "batch", 3
    return models.build(
        [
            models.node("Mul", ["x", "scale"], ["scaled"]),
            models.node("Add", ["total", "scaled"], ["next_total"]),
            models.node("ReduceSum", ["next_total", "axes"], ["y"], keepdims=0),
        ],
        [models.value("x", ("batch", 3)), models.value("scale", []), models.value("total", state)],
        [models.value("y", ("batch", 3)), models.value("next_total", state)],
        axes=[0],
    )


@pytest.mark.parametrize("threads", [1, os.cpu_count()])
def test_streams_of_any_rows_and_settings_get_their_own_answers(together, saved, threads):
    def client(model, number):
        model.reset()
        x = np.random.default_rng(number).integers(9, size=(1 + number % 3, 3)).astype(np.float32)
        scale = np.float32(1 + number % 2)
        for step in range(1, 150):
            found = model.run({"x": x, "scale": scale})["y"]
            np.testing.assert_array_equal(found, 2 * step * scale * x)

    assert together(saved(scaled_sum()), client, state=TOTAL, threads=threads, max_batch=5)


def slow_lookup():
    """y is each row's entry in a table. The work on `ballast` makes calls queue."""
    nodes = [
        models.node("Gather", ["table", "x"], ["y"]),
        models.node("Mul", ["y", "ballast"], ["wide"]),
        models.node("MatMul", ["wide", "square"], ["product"]),
        models.node("ReduceSum", ["product", "axes"], ["z"], keepdims=0),
    ]
    return models.build(
        nodes,
        [models.value("x", ("batch", 1), "int64")],
        [models.value("y", ("batch", 1)), models.value("z", ("batch",))],
        table=np.arange(100, dtype=np.float32),
        ballast=np.ones((1, 1024), np.float32),
        square=np.ones((1024, 1024), np.float32),
        axes=[1],
    )


@pytest.mark.parametrize("threads", [1, os.cpu_count()])
def test_a_bad_or_hasty_call_harms_no_other_in_its_batch(load, saved, driver, threads):
    path = saved(slow_lookup())
    loaded = [load(path, max_batch=4, threads=threads) for _ in range(8)]

    def client(number):
        model, answered = loaded[number], 0
        for step in range(200):
            x, timeout = np.array([[(number + step) % 100]]), None
            if number < 2 and step % 40 == 20:
                with pytest.raises(nnburst.InvalidArgumentError):
                    model.run(x + 1000)
            if number == 2 and step > WARM:
                timeout = 10 ** (-4 + step % 20 / 10)
            try:
                assert model.run(x, timeout=timeout)["y"] == x
                answered += 1
            except nnburst.MissedDeadlineError:
                assert timeout
        if number % 2:
            model.close()  # While the others go on.
        return answered

    with ThreadPoolExecutor(8) as pool:
        answered = sum(pool.map(client, range(8)))
    row = driver.model(path.stem)
    assert 1 < max(row["batch_sizes"]) <= 4
    assert sum(size * count for size, count in row["batch_sizes"].items()) >= answered
