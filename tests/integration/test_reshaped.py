"""Calls whose shapes change, and large results."""

import gc
import os
from array import array

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nnburst
from nnburst import hal
from nnburst_shared.channel import polling
from tests.support import onnx_models as models
from tests.support.drivers import kill
from tests.support.needs import need
from tests.support.onnx_models import node, value

SHAPES = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=5, max_size=25)
KINDS = {
    "declared": models.relu(["a", "b"]),
    "undeclared": models.unary("Relu", ["a", "b"], result_shape=None),
    "by value": models.unary("NonZero", ["a", "b"], result_shape=[2, "n"], result_dtype="int64"),
    "an input": models.build([], [value("x", ["a", "b"])], [value("x", ["a", "b"])]),
    "true when square": models.build(
        [
            node("Shape", ["x"], ["s"]),
            node("Gather", ["s", "flip"], ["t"]),
            node("ConstantOfShape", ["t"], ["y"]),
        ],
        [value("x", ["a", "b"])],
        [value("y", ["a", "b"])],
        flip=np.int64([1, 0]),
    ),
}


def words(*numbers):
    return array("q", numbers).tobytes()


@pytest.mark.parametrize("kind", KINDS)
def test_any_order_of_shapes_gives_the_engines_answers(driver, kind):
    content, random = KINDS[kind].SerializeToString(), np.random.default_rng(0)
    session = models.in_process(content)

    @settings(max_examples=12, suppress_health_check=list(HealthCheck))
    @given(SHAPES)
    def check(shapes):
        with nnburst.load(content, address=driver.address) as model:
            for shape in [(3, 3)] * 3 + shapes:
                x = random.integers(-1, 2, shape).astype(np.float32)
                [ours], [theirs] = model.run(x).values(), session.run(None, {"x": x})
                np.testing.assert_array_equal(ours, theirs, strict=True)

    with nnburst.load(content, address=driver.address):
        check()


def test_a_graph_is_repeated_and_reshaped_in_one_worker(start_driver):
    b, own = hal.ModelBuilder(), start_driver()
    x, y = b.input("x", (-1, 4)), b.input("y", (-1, 4))
    with nnburst.load(
        b.build({"less": b.sub(y, x), "sum": b.add(x, y)}), address=own.address
    ) as model:
        for step, rows in enumerate([3] * 5 + [1, 3, 2, 2, 2, 2, 7, 7, 7, 7, 3]):
            feeds = {"x": np.ones((rows, 4), np.float32), "y": np.full((rows, 4), step, np.float32)}
            np.testing.assert_equal(
                model.run(feeds), {"less": feeds["y"] - 1, "sum": feeds["y"] + 1}
            )
        [row] = own.status()["models"]
        assert (row["restarts"], row["executions"]) == (0, 16)


def test_a_bound_calls_outputs_follow_their_values(driver):
    with nnburst.load(models.counting().SerializeToString(), address=driver.address) as model:
        call = model.bind()
        for n in 5, 5, 5, 5, 2, 2, 5, 0, 9000, 9000, 3, 5:
            call.inputs["n"] = n
            call.run()
            assert (call.outputs["range"].tolist(), call.outputs["twice"]) == ([*range(n)], 2 * n)


def test_a_wrong_shape_and_a_crash_cost_no_later_call(driver, saved):
    path = saved(models.add(1, ["n", 3]))
    with nnburst.load(path, address=driver.address) as model:
        for trouble in "shape", "rank", "crash":
            for rows in 9, 2, 5, 1:
                assert model.run(np.ones((rows, 3), np.float32))["y"].tolist() == [[2] * 3] * rows
            if trouble == "crash":
                kill(driver.worker(path.stem))
                assert model.run(np.ones((4, 3), np.float32))["y"].shape == (4, 3)
                continue
            with pytest.raises(nnburst.InvalidArgumentError, match=r"expects shape \(n, 3\)"):
                model.run(np.ones((2, 4) if trouble == "shape" else 3, np.float32))


def test_compute_reshaped_checks_what_it_is_given(driver, saved):
    need(polling.is_available(), "the C extensions")
    with hal.connect(driver.address) as connection:
        prepared = connection.device().prepare_model(saved(models.add(1)))
        burst, pool = prepared.configure_execution_burst(), hal.Memory(128)
        hold, floats = burst.cache_memory(pool), pool.array(32, np.float32)

        def execution(output_at, **keywords):
            ends = [hal.Argument(0, 0, 8, (2,), 56)], [hal.Argument(0, output_at, 64)]
            return burst.create_reusable_execution(hal.Request(*ends, [pool], **keywords))

        good = execution(64, reshapable_inputs=True)
        bad = [(1, 17), (1, -2), (1, 2**62), (2, 1, 1), (1,), (1, 1, 0), (99,), (-1,), ()]
        for shapes in [words(*numbers) for numbers in bad] + [b"odd"]:
            for n in 2, 16, 7, 1:
                floats[:16] = n
                assert good.compute_reshaped(words(1, n)) == words(0, 4 * n, 1, n)
                assert floats[16 : 16 + n].tolist() == [n + 1] * n
            with pytest.raises(nnburst.InvalidArgumentError):
                good.compute_reshaped(shapes)
        assert good.compute().output_shapes[0].dimensions == (2,)
        with pytest.raises(nnburst.InvalidArgumentError, match="overlaps"):
            execution(32, reshapable_inputs=True).compute_reshaped(words(1, 2))
        with pytest.raises(nnburst.InvalidArgumentError, match="reshapable_inputs"):
            execution(64).compute_reshaped(words(1, 2))
        del hold


@pytest.mark.filterwarnings("ignore:This process")
def test_large_results_reuse_memory_only_when_the_caller_has_dropped_them(driver):
    def run(n):
        return model.run(np.full(2**18, n, np.float32))["y"]

    with nnburst.load(models.add(1).SerializeToString(), address=driver.address) as model:
        kept = [run(0), run(1)[5:9], memoryview(run(2)), run(3).view(np.int32)]
        address = run(7).ctypes.data
        assert [run(n).ctypes.data for n in range(5)] == [address] * 5
        if not (child := os.fork()):
            kept[0][...] = -1
            os._exit(0)
        os.waitpid(child, 0)
    gc.collect()
    assert kept[0].flags.writeable
    assert [set(np.asarray(result).view(np.float32)) for result in kept] == [{1}, {2}, {3}, {4}]
