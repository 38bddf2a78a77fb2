"""Batches of streams, and of requests whose lengths differ."""

import numpy as np
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support import sequence_models as sequences

PAD = {"x": 7, "mask": 0}


def test_padded_calls_get_their_own_extents_and_answers(together, saved):
    def client(model, seed):
        random = np.random.default_rng(seed)
        for _ in range(50):
            x = random.normal(size=random.integers(1, (3, 20))).astype(np.float32)
            found = model.run({"x": x, "mask": np.ones_like(x)})
            np.testing.assert_array_equal(found["y"], 2 * x, strict=True)
            np.testing.assert_allclose(found["mean"], x.mean(1), atol=1e-6)

    assert together(saved(sequences.masked()), client, pad=PAD)


def test_an_output_that_belies_its_declared_length_is_not_cut(together, saved):
    twice = models.unary("Concat", ["n", "length"], axis=1)
    twice.graph.node[0].input.append("x")
    path = saved(twice)

    def client(model, length):
        for _ in range(20):
            assert model.run([[length] * (length + 1)])["y"].tolist() == [
                [length] * (2 * length + 2)
            ]

    assert not together(path, client, rounds=3, pad={"x": 0})


def test_streams_batch_whatever_their_ages(together, saved):
    def client(model, seed):
        model.reset()
        x = np.full((1 + seed % 2, 1 + seed % 3 // 2), seed, np.float32)
        for step in range(1, 30):
            assert model.run(x)["y"].tolist() == (step * x.sum(1)).tolist()

    assert together(saved(sequences.history()), client, state={"present.*": "past.*"})


def test_inputs_without_rows_are_never_mixed(together, saved):
    inputs = [models.value("x", ["n", 2]), models.value("gain", [])]
    scaled = models.build(
        [models.node("Mul", ["x", "gain"], ["y"])], inputs, [models.value("y", ["n", 2])]
    )

    def client(model, seed):
        for step in range(50):
            gain = (seed + step // 10) % 2 + 1
            assert model.run({"x": [[seed, 1]], "gain": gain})["y"].tolist() == [
                [seed * gain, gain]
            ]

    assert together(saved(scaled), client)


@pytest.mark.parametrize(
    ("model", "keywords", "reason"),
    [
        (sequences.masked(), {"pad": {"x": 0}}, "'mask' .* has the extent 'length' too"),
        (sequences.masked(), {"pad": {"z": 0}}, "no input 'z'"),
        (sequences.masked(), {"pad": {"x": "a", "mask": 0}}, "'a' is no value of 'x'"),
        (sequences.masked(), {"pad": {"x": [], "mask": 0}}, "`pad` from inputs' names"),
        (sequences.masked(), {"pad": PAD, "max_batch": 1}, "set max_batch above 1"),
        (sequences.masked(("batch", "other")), {"pad": PAD}, "'y' .* cannot be cut back"),
        (models.relu(["n", 3]), {"pad": {"x": 0}}, "needs an open extent besides its rows"),
        (models.unary("Abs", "nm", "uint8"), {"pad": {"x": -1}}, "-1 is no value"),
        (models.unary("Abs", "nm", "int64"), {"pad": {"x": 0.5}}, "0.5 is no value"),
        (
            sequences.history(),
            {"pad": {"x": 0}, "state": {"present.*": "past.*"}},
            "enter its state",
        ),
        (
            sequences.running_sum(state_shape=(1, 3), result_shape=(None, 3)),
            {"state": {"next_total": "total"}},
            r"no extent of the state 'total' \(1, 3\) is known to be the batch",
        ),
    ],
)
def test_what_cannot_be_batched_is_refused_at_load(driver, saved, model, keywords, reason):
    with pytest.raises(nnburst.InvalidArgumentError, match=reason):
        nnburst.load(saved(model), address=driver.address, **{"max_batch": 8} | keywords)
