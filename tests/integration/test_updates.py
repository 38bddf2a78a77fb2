"""`update` of ONNX models, against the engine in this process. test_pytorch.py has .pt2."""

from unittest.mock import MagicMock

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnburst
from tests.support import networks, tflite_models
from tests.support import onnx_models as models
from tests.support.drivers import kill
from tests.support.needs import need_module, need_opencl
from tests.support.onnx_models import build, graph, node, value

ZEROS = np.zeros((1, 4), np.float32)


def with_weights(model, weights):
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in changed.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
    return changed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "shape"),
    [(networks.mlp, (3, 256)), (lambda: networks.resnet_18((1, 3, 32, 32)), (1, 3, 32, 32))],
)
def test_weights_that_the_engine_packs_or_folds(
    publish, update, load, name, driver, network, shape
):
    publish(model := network(), threads=1)
    follower, random = load(name), np.random.default_rng(0)
    x = random.normal(size=shape).astype(np.float32)
    for start in 0, 1:
        some = [tensor for tensor in model.graph.initializer if tensor.dims][start::2]
        weights = {tensor.name: numpy_helper.to_array(tensor) * np.float32(0.9) for tensor in some}
        update({name: np.asfortranarray(array) for name, array in weights.items()})
        model = with_weights(model, weights)
        [expected] = models.in_process(model.SerializeToString()).run(None, {"x": x})
        np.testing.assert_array_equal(*follower.run(x).values(), expected)
    kill(driver.worker(name))
    np.testing.assert_array_equal(*follower.run(x).values(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("is_external", [False, True])
def test_a_large_model_in_parts(publish, update, driver, name, folder, device, is_external):
    if device == "opencl":
        need_opencl()
    model, x = networks.mlp(1024, 3), np.ones((1, 1024), np.float32)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    publish(
        models.save(copy, folder / "mlp.onnx", save_as_external_data=is_external), device=device
    )
    for tensor in model.graph.initializer[:3]:
        update(weights := {tensor.name: -numpy_helper.to_array(tensor)})
        model = with_weights(model, weights)
    with nnburst.load(name, address=driver.address) as follower:
        [expected] = models.in_process(model.SerializeToString()).run(None, {"x": x})
        np.testing.assert_allclose(*follower.run(x).values(), expected, atol=1e-4)


def test_external_weights_of_a_subgraph(publish, update, load, name, folder):
    def branch(number):
        nodes, ends = (
            [node("Neg", [f"w{number}"], [f"out{number}"])],
            [value(f"out{number}", [500])],
        )
        return graph(nodes, [], ends, **{f"w{number}": np.full(500, number, np.float32)})

    choice = node("If", ["x"], ["y"], then_branch=branch(1), else_branch=branch(2))
    model = build([choice], [value("x", [], "bool")], [value("y", [500])])
    publish(models.save(model, folder / "if.onnx", save_as_external_data=True, location="w"))
    (folder / "w").unlink()
    follower = load(name)
    assert [follower.run(x)["y"][0] for x in (True, False)] == [-1, -2]
    update({"w2": np.full(500, 3, np.float32)})
    assert [follower.run(x)["y"][0] for x in (True, False)] == [-1, -3]


def test_constants_subgraphs_and_weights_that_are_not_raw(publish, update, load, name):
    def branch(number):
        nodes = [node("Identity", ["inner"], [f"out{number}"])]
        return graph(nodes, [], [value(f"out{number}", [200])], inner=np.zeros(200, np.float32))

    model = build(
        [
            node("Constant", [], ["constant"], value=numpy_helper.from_array(np.float32(0))),
            node("If", ["x"], ["chosen"], then_branch=branch(0), else_branch=branch(1)),
            node("Cast", ["listed"], ["cast"], to=onnx.TensorProto.FLOAT),
            node("Sum", ["chosen", "constant", "cast"], ["y"]),
        ],
        [value("x", [], "bool")],
        [value("y", [200])],
    )
    # As small numbers, these take an eighth of the room, so every length around them changes.
    model.graph.initializer.append(
        helper.make_tensor("listed", onnx.TensorProto.INT64, [200], [0] * 200)
    )
    publish(model)
    inner, listed = np.ones(200, ">f4"), np.arange(200)
    update({"inner": inner, "constant": np.float32(10), "listed": listed})
    for x in True, False:
        assert load(name).run(np.array(x))["y"].tolist() == list(range(11, 211))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, np.float16, np.bool_])
def test_other_types(publish, update, load, name, dtype):
    is_packed = dtype is ml_dtypes.int4
    convert = (
        node("DequantizeLinear", ["w", "one"], ["c"])
        if is_packed
        else node("Cast", ["w"], ["c"], to=1)
    )
    nodes, ends = [convert, node("Add", ["x", "c"], ["y"])], ([value("x", [3])], [value("y", [3])])
    publish(build(nodes, *ends, w=np.zeros(3, dtype), one=np.float32(1)))
    update({"w": (new := np.array([1, 0, -3]).astype(dtype))})
    assert load(name).run([0, 0, 0])["y"].tolist() == new.astype(np.float32).tolist()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"secnod": ZEROS[0]}, "no weight 'secnod' .did you mean 'second'"),
        ({"second": ZEROS}, r"has the shape \(4,\), not \(1, 4\)"),
        ({"second": np.zeros(4)}, "is float32, not float64"),
        ({"second": ["a"] * 4}, "no array of numbers"),
        ({"second": None}, "no array of numbers"),
        ({4: ZEROS[0]}, "from their names"),
    ],
)
def test_a_wrong_weight_changes_nothing(publish, update, load, name, weights, message):
    publish(models.two_layers(1))
    with pytest.raises(nnburst.InvalidArgumentError, match=message):
        update({"first": ZEROS[0], **weights})
    model = load(name)
    assert set(model.run(ZEROS)["y"].flat) == {model.version} == {1}
    assert update(models.layer_weights(2)) == 2


def test_what_cannot_be_updated_is_refused(publish, update):
    with pytest.raises(nnburst.InvalidArgumentError, match="neither a file nor a served model"):
        update(models.layer_weights(2))
    publish(models.two_layers(1), options={"add_initializer": {"first": ZEROS[0]}})
    with pytest.raises(nnburst.InvalidArgumentError, match="at least one"):
        update({})
    with pytest.raises(nnburst.InvalidArgumentError, match="comes from the option"):
        update(models.layer_weights(2))
    reshape = node("Reshape", ["x", "shape"], ["y"])
    publish(build([reshape], [value("x", [6])], [value("y", None)], shape=np.array([2, 3])))
    with pytest.raises(nnburst.InvalidArgumentError, match="would change the shapes"):
        update({"shape": np.array([3, 2])})


def test_litert_models_are_published_but_not_updated(publish, update, load, name):
    need_module("ai_edge_litert")
    publish(tflite_models.three_outputs())
    with pytest.raises(nnburst.InvalidArgumentError, match="only ONNX and"):
        update({"w": ZEROS})
    assert load(name).version == 1


def test_from_a_process_whose_files_the_driver_cannot_open(
    publish, update, load, name, monkeypatch
):
    unseen = MagicMock()
    unseen.__enter__.return_value.fileno.return_value = 1 << 30
    monkeypatch.setattr("nnburst.hal._weights._in_a_file", lambda _: unseen)
    publish(models.two_layers(1, 1 << 19))
    assert update(models.layer_weights(2, 1 << 19)) == 2
    assert unseen.__exit__.called
    assert set(load(name).run(np.zeros((1, 1 << 19), np.float32))["y"].flat) == {2}
