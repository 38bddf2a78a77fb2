"""Whatever onnxruntime runs gives the same answers here, on every device."""

import asyncio
import pickle
import platform
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import kill
from tests.support.needs import need_opencl
from tests.support.onnx_models import build, node, value

NUMPY_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
OTHER_TYPES = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "int4 uint4 int2 uint2"
)


@pytest.fixture(params=["cpu", "opencl"])
def load(request, load):
    if request.param == "opencl":
        need_opencl()
    return partial(load, device=request.param)


@pytest.fixture
def same_answers(load):
    def check(model, *all_feeds):
        session, loaded = models.in_process(model.SerializeToString()), load(model)
        names = [output.name for output in session.get_outputs()]
        for feeds in all_feeds * 2:
            results = loaded.run(feeds)
            assert list(results) == names
            for result, expected in zip(results.values(), session.run(None, feeds), strict=True):
                np.testing.assert_array_equal(result, expected, strict=True)
        return loaded

    return check


def test_every_numpy_dtype(same_answers):
    types = NUMPY_TYPES.split()
    model = build(
        [node("Transpose", [dtype], [f"{dtype}.T"]) for dtype in types],
        [value(dtype, [2, 3], dtype) for dtype in types],
        [value(f"{dtype}.T", [3, 2], dtype) for dtype in types],
    )
    loaded = same_answers(model, {t: np.arange(6).reshape(2, 3).astype(t) for t in types})
    assert [spec.dtype.name for spec in loaded.inputs] == types


@pytest.mark.parametrize("name", OTHER_TYPES.split())
@pytest.mark.parametrize("result_shape", [["n"], ["other"]], ids=["in place", "copied"])
def test_dtypes_that_numpy_lacks(load, name, result_shape):
    dtype = np.dtype(getattr(ml_dtypes, name))
    element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    numbers = np.array({"int2": [1, -2, 0], "int4": [1, -8, 7]}.get(name, [1, 2, 1]), np.float32)
    narrow = load(models.unary("Cast", ["n"], "float32", result_shape, dtype, to=element))
    widen = load(models.unary("Cast", ["n"], dtype, result_shape, "float32", to=1))
    narrowed = narrow.run(numbers)["y"]
    assert narrowed.dtype == dtype
    assert narrowed.astype(np.float32).tolist() == numbers.tolist()
    assert widen.run(numbers.astype(dtype))["y"].tolist() == numbers.tolist()


def test_scalars(same_answers):
    loaded = same_answers(models.unary("Neg", []), {"x": np.array(2, np.float32)})
    assert loaded.inputs[0].shape == ()
    assert loaded.run(3)["y"] == loaded.run(np.float32(3))["y"] == -3


def test_unknown_rank_is_no_scalar(same_answers):
    feeds = [{"x": np.ones(shape, np.float32)} for shape in [(), (3,), (2, 0), (2, 3, 4)]]
    assert same_answers(models.unary("Neg", None), *feeds).inputs[0].shape is None


def test_empty_tensors_and_symbolic_shapes(same_answers):
    feeds = [{"x": np.ones((rows, 3), np.float32)} for rows in (0, 1, 5000, 0, 2)]
    [spec] = same_answers(models.relu(["rows", 3]), *feeds).inputs
    assert (spec.shape, spec.dimension_names) == ((-1, 3), ("rows", ""))


def test_strings(same_answers):
    texts = [["a", "", "żółć 🐢"], ["nul\0inside"], [], ["long " * 50_000, "x"], ["b", "c", "d"]]
    model = build(
        [node("StringConcat", ["x", "x"], ["y"])],
        [value("x", ["n"], object)],
        [value("y", ["n"], object)],
    )
    loaded = same_answers(model, *({"x": np.array(text, object)} for text in texts))
    for given in ["é"], np.array(["é"]), ["é".encode()]:
        assert loaded.run(given)["y"].tolist() == ["éé"]


def test_scalar_string(same_answers):
    same_answers(models.unary("Identity", [], object), {"x": np.array("one", object)})


def test_output_that_grows_shrinks_and_is_empty(same_answers, driver):
    counts = [3, 100_000, 2, 0, 400_000, 3]
    model = models.counting()
    same_answers(model, *({"n": np.array(n)} for n in counts))
    assert driver.model(model.doc_string)["executions"] == 2 * len(counts)


@pytest.mark.parametrize("declared", [["n"], [4]])
def test_declared_output_shape_that_is_wrong(same_answers, declared):
    model = build([node("Compress", ["x", "keep"], ["y"], axis=0)], [], [value("y", declared)])
    model.graph.input.extend([value("x", ["n"]), value("keep", ["n"], "bool")])
    keeps = [[True] * 4, [True, False, True, False], [False] * 4, [True] * 3000]
    same_answers(model, *({"x": np.ones(len(k), np.float32), "keep": np.array(k)} for k in keeps))


def test_inputs_may_disagree_on_a_named_extent(same_answers):
    model = build(
        [node("Add", ["a", "b"], ["y"])],
        [value("a", ["n"]), value("b", ["n"])],
        [value("y", ["n"])],
    )
    same_answers(model, {"a": np.ones(1, np.float32), "b": np.ones(5, np.float32)})


def test_outputs_that_are_inputs_or_constants(same_answers):
    model = build([], [value("x", [2])], [value("x", [2]), value("w", [2])], w=np.float32([5, 6]))
    same_answers(model, {"x": np.float32([1, 2])}, {"x": np.float32([3, 4])})


def test_model_without_inputs(load):
    assert load(build([], [], [value("w", [1])], w=np.float32([7]))).run()["w"] == 7


def test_initialiser_can_be_overridden(same_answers):
    model = models.add([10])
    model.graph.input.append(value("amount", [1]))
    x = np.float32([1])
    loaded = same_answers(model, {"x": x}, {"x": x, "amount": np.float32([5])})
    assert [spec.name for spec in loaded.inputs] == ["x"]
    assert [spec.name for spec in loaded.optional_inputs] == ["amount"]
    assert loaded.run(x)["y"] == 11


def save_with_weights(model, path):
    path.parent.mkdir(exist_ok=True)
    external = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    return models.save(model, path, save_as_external_data=True, **external)


def test_external_weights_lie_beside_the_model(load, folder, monkeypatch):
    for amount in 1, 2:
        save_with_weights(models.add([amount] * 4096), folder / str(amount) / "net.onnx")
    monkeypatch.chdir(folder)
    x = np.zeros(4096, np.float32)
    one, two = load("1/net.onnx"), load("2/net.onnx")
    assert (one.run(x)["y"][0], two.run(x)["y"][0]) == (1, 2)

    with open("1/weights.bin", "r+b") as weights:
        weights.write((x + 3).tobytes())
    assert (one.run(x)["y"][0], load("1/net.onnx").run(x)["y"][0]) == (1, 3)


def test_external_weights_in_subgraphs_and_attributes(load, folder):
    constant = node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(np.float32([1, 2])))
    branch = models.graph(
        [node("Add", ["c", "w"], ["z"])], [], [value("z", [2])], w=np.ones(2, "f")
    )
    choice = node("If", ["x"], ["y"], then_branch=branch, else_branch=branch)
    model = build([constant, choice], [value("x", [], "bool")], [value("y", [2])])
    loaded = load(save_with_weights(model, folder / "net.onnx"))
    assert loaded.run(True)["y"].tolist() == [2, 3]


def test_missing_or_short_weights_are_named(load, folder):
    path = save_with_weights(models.add([1] * 4096), folder / "net.onnx")
    with pytest.raises(nnburst.InvalidArgumentError, match=r"weights\.bin.*by its path"):
        load(path.read_bytes())
    (folder / "weights.bin").write_bytes(b"short")
    with pytest.raises(nnburst.InvalidArgumentError, match=r"net\.onnx"):
        load(path)
    (folder / "weights.bin").unlink()
    with pytest.raises(nnburst.InvalidArgumentError, match=r"weights\.bin.*No such file"):
        load(path)


def test_sequences_maps_and_optionals_have_the_engines_forms(load):
    model = models.structures()
    session, loaded = models.in_process(model.SerializeToString()), load(model)
    assert [spec.value_type for spec in loaded.inputs] == [
        "seq(tensor(float))",
        "map(string,tensor(float))",
    ]
    rows = np.float32([[np.nan, -0.0], [np.inf, 1e-40]])
    for feeds in [
        {"list": [rows, rows[:0], rows.T], "map": {"é": 1.5, "b": 2.0}, "maybe": rows},
        {"list": [], "map": {"b": 3.0}, "maybe": None},
        {"list": [np.ones((300, 300), np.float32)], "map": {"other": 1.0}},
    ]:
        expected = session.run(None, feeds)
        np.testing.assert_equal(list(loaded.run(feeds).values()), expected)
        np.testing.assert_equal(list(asyncio.run(loaded.run_async(feeds)).values()), expected)
    for bad in [rows.astype(np.float64)], {"a": 1}, [object()]:
        with pytest.raises(nnburst.InvalidArgumentError, match="'list'"):
            loaded.run({"list": bad, "map": {"b": 1.0}})
    assert pickle.loads(pickle.dumps(loaded)).run({"list": [], "map": {"b": 1.0}})["list2"] == []


def test_bound_call_with_a_sequence_output(load):
    sequence = onnx.helper.make_tensor_sequence_value_info("y", 1, None)
    model = build([node("SequenceConstruct", ["x", "x"], ["y"])], [value("x", [1])], [sequence])
    with load(model).bind() as call:
        for x in 1, 2:
            call.inputs["x"] = [x]
            call.run()
            assert call.outputs["y"] == [x, x]


def test_tensors_in_options_tell_models_apart_and_outlast_a_crash(load, saved, driver):
    path = saved(models.add([1]))
    five, same, seven = (
        load(path, options={"add_initializer": {"amount": np.float32([n])}}) for n in (5, 5, 7)
    )
    rows = [row for row in driver.status()["models"] if row["name"] == path.stem]
    assert len(rows) == 2
    for worker in {row["worker_pid"] for row in rows}:
        kill(psutil.Process(worker))
    assert [model.run([1])["y"][0] for model in (five, same, seven, load(path))] == [6, 6, 8, 2]


@pytest.mark.slow
def test_external_tensor_past_what_protobuf_holds(driver, folder):
    count = 5 << 27
    nodes = [node("Gather", ["w", "x"], ["found"]), node("Add", ["found", "small"], ["y"])]
    model = build(nodes, [value("x", [1], "int64")], [value("y", [1])])
    for name, size, offset in ("small", 1, 0), ("w", count, 4096):
        tensor = model.graph.initializer.add(name=name, data_type=1, dims=[size], data_location=1)
        for key, text in ("location", "w.bin"), ("offset", offset), ("length", 4 * size):
            tensor.external_data.add(key=key, value=str(text))
    (folder / "net.onnx").write_bytes(model.SerializeToString())

    def write(small, last):
        weights.seek(0)
        weights.write(np.float32(small).tobytes())
        weights.seek(4096 + 4 * count - 4)
        weights.write(np.float32(last).tobytes())

    with open(folder / "w.bin", "wb", buffering=0) as weights:
        write(1, 7)
        with nnburst.load(folder / "net.onnx", address=driver.address) as loaded:
            write(2, 9)
            assert [loaded.run([at])["y"][0] for at in (0, count - 1)] == [1, 8]


def test_engine_error_names_the_shapes_and_spoils_nothing(load):
    model = build([node("Gather", ["w", "x"], ["y"])], [], [value("y", [1])], w=np.float32([5, 6]))
    model.graph.input.append(value("x", [1], "int64"))
    loaded = load(model)
    for _ in range(2):
        with pytest.raises(nnburst.InvalidArgumentError, match=r"'x' \(1,\).*out of data bounds"):
            loaded.run([9])
        assert loaded.run([1])["y"] == 6


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the option is for x86")
def test_flushing_of_denormals_holds_in_every_thread(load):
    flushing = load(models.add(1e-39), options={"session.set_denormal_as_zero": True})
    tiny = np.float32([1e-39])
    assert [flushing.run(tiny)["y"][0] for _ in range(4)] == [0] * 4


def test_engine_options(load):
    options = {"graph_optimization_level": "ORT_DISABLE_ALL", "session.disable_prepacking": True}
    assert load(models.add(1), options=options).run([1])["y"] == 2
    level = models.onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert load(models.add(1), options={"graph_optimization_level": level}).run([1])["y"] == 2
    with pytest.raises(nnburst.InvalidArgumentError, match="'no_such_option'"):
        load(models.relu(), options={"no_such_option": 1})
