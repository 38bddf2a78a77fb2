"""`load`, `Model.run`, `bind` and `empty`."""

import gc
import os

import numpy as np
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import mapped_pools, own_shm_entries, run_client, shm_entries
from tests.support.onnx_models import build, node, value
from tests.support.puppet import HOLD
from tests.support.waiting import eventually

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
Y = np.maximum(X, 0)


class WithArray:
    def __array__(self, dtype=None, copy=None):
        return X


class WithDlpack:
    __dlpack__ = staticmethod(X.__dlpack__)
    __dlpack_device__ = staticmethod(X.__dlpack_device__)


def two_in_two_out():
    return build(
        [node("Add", ["a", "b"], ["sum"]), node("Sub", ["a", "b"], ["difference"])],
        [value("a", ["n", 3]), value("b", ["n", 3])],
        [value("sum", ["n", 3]), value("difference", ["n", 3])],
    )


def test_every_form_of_input(load):
    model = load(models.relu(["n", 3]))
    forms = [
        X,
        {"x": X},
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.frombuffer(X.tobytes(), np.float32).reshape(2, 3),
        X.astype(">f4"),
        X.astype(np.float16),
        X.tolist(),
        X.astype(int).tolist(),
        list(X),
        WithArray(),
        WithDlpack(),
    ]
    for form in forms:
        np.testing.assert_array_equal(model.run(form)["y"], Y, strict=True)


def test_the_caller_owns_the_results(load):
    model = load(models.add(1))
    first, second = model.run([1])["y"], model.run([2])["y"]
    assert (first, second) == (2, 3)
    assert first.flags.owndata


def test_chosen_outputs(load):
    model = load(two_in_two_out())
    assert list(model.run({"b": X, "a": X}, outputs=["difference"])) == ["difference"]
    results = model.run({"a": X, "b": X}, outputs=["difference", "sum"])
    assert [array.tolist() for array in results.values()] == [(X - X).tolist(), (X + X).tolist()]


@pytest.mark.parametrize(
    ("inputs", "keywords", "message"),
    [
        ({"a": X, "c": X}, {}, "no input 'c'; it has 'a', 'b'"),
        ({"a": X}, {}, "missing input 'b'"),
        (X, {}, "inputs 'a', 'b'; pass a dict"),
        ({"a": X, "b": X.astype(float)}, {}, "'b' expects float32, got float64"),
        ({"a": X, "b": X.T}, {}, r"'b' expects shape \(n, 3\), got \(3, 2\)"),
        ({"a": X, "b": X[0]}, {}, r"'b' expects shape \(n, 3\), got \(3,\)"),
        ({"a": X, "b": X}, {"outputs": ["z"]}, "no output 'z'; it has 'sum', 'difference'"),
        ({"a": X, "b": X}, {"timeout": -1}, "timeout must be"),
    ],
)
def test_wrong_call_says_what_was_expected(load, inputs, keywords, message):
    model = load(two_in_two_out())
    with pytest.raises(nnburst.InvalidArgumentError, match=message):
        model.run(inputs, **keywords)
    assert model.run({"a": X, "b": X})["sum"].tolist() == (2 * X).tolist()


def test_bad_files_are_named(load, folder):
    whole = models.add([1] * 999).SerializeToString()
    contents = {"cut.onnx": whole[:2000], "text.onnx": b"<html>\n", "empty.onnx": b""}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    os.mkfifo(folder / "pipe.onnx")
    (folder / "folder.onnx").mkdir()
    for name in *contents, "pipe.onnx", "folder.onnx", "missing.onnx":
        with pytest.raises(nnburst.InvalidArgumentError, match=name):
            load(folder / name)
    with pytest.raises(nnburst.InvalidArgumentError, match=r"'missing\.onnx' is neither a file"):
        load("missing.onnx")


@pytest.mark.parametrize("name", ["a b%20?#é.onnx", "no_suffix", "wrong.ort", "two\nlines.onnx"])
def test_any_file_name(load, folder, name):
    (folder / name).write_bytes(models.add(len(name)).SerializeToString())
    assert load(folder / name).run([0])["y"] == len(name)


def test_file_name_that_is_not_utf8(load, folder, driver):
    path = folder / os.fsdecode(b"caf\xe9.onnx")
    path.write_bytes(models.add(0.25).SerializeToString())
    assert load(path).run([0])["y"] == 0.25
    assert driver.model("caf\\udce9")["state"] == "ready"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device": "tpu"}, "no device 'tpu'; it has .*'cpu'"),
        ({"threads": -1}, "threads must be"),
        ({"threads": "two"}, "threads and max_batch are ints"),
        ({"feature_level": 4}, "feature_level must be"),
        ({"signature": "serve"}, "has no signatures"),
        ({"max_batch": 8}, r"cannot be batched: the first extent of 'x' \(64,\) is not open"),
        ({"max_batch": -1}, "max_batch must be"),
    ],
)
def test_wrong_options(load, keywords, message):
    with pytest.raises(nnburst.InvalidArgumentError, match=message):
        load(models.relu(), **keywords)


def test_equal_content_is_one_model(load, saved, folder, driver):
    path = saved(models.add(1))
    (folder / "copy.onnx").write_bytes(path.read_bytes())
    for source in path, str(path), folder / "copy.onnx", path.read_bytes():
        load(source, device="CPUExecutionProvider").run([1])
    assert driver.model(path.stem)["executions"] == 4
    load(path, threads=1)
    assert [row["name"] for row in driver.status()["models"]].count(path.stem) == 2


def test_closing_or_dropping_a_model_unloads_it(driver, transport, saved):
    path = saved(models.add(1))
    with nnburst.load(path, address=driver.address, transport=transport) as model:
        call = model.bind((1,))
        call.run()
    eventually(lambda: not driver.model(path.stem))
    for use in lambda: model.run([1]), lambda: model.bind((1,)), call.run:
        with pytest.raises(nnburst.Error, match="closed"):
            use()
    gc.disable()
    try:
        nnburst.load(path, address=driver.address, transport=transport).run([1])
        eventually(lambda: not driver.model(path.stem))
    finally:
        gc.enable()


def test_bound_call_runs_in_place(load, driver):
    source = two_in_two_out()
    with load(source).bind({"a": (2, 3)}) as call:
        total = call.outputs["sum"]
        call.inputs["b"] = X
        for step in range(3):
            call.inputs["a"][...] = step
            call.run()
            assert call.outputs["sum"] is total
            np.testing.assert_array_equal(total, X + step)
    row = driver.model(source.doc_string)
    assert (row["bytes_imported"], row["bytes_copied"]) == (3 * 4 * X.nbytes, 0)


def test_bound_output_is_a_new_view_only_if_its_shape_depends_on_data(load):
    with load(models.counting()).bind() as call:
        twice, earlier = call.outputs["twice"], []
        for count in 3, 50_000, 1, 0:
            call.inputs["n"][...] = count
            call.run()
            assert call.outputs["twice"] is twice
            assert twice == 2 * count
            np.testing.assert_array_equal(call.outputs["range"], np.arange(count))
            earlier.append(call.outputs["range"])
    assert earlier[0].tolist() == [0, 1, 2]


def test_bind_refuses_what_it_cannot_lay_out(load):
    model = load(two_in_two_out())
    with pytest.raises(nnburst.InvalidArgumentError, match=r"'a' has the open shape \(n, 3\)"):
        model.bind()
    with pytest.raises(nnburst.InvalidArgumentError, match=r"expects shape \(n, 3\), got \(2, 4\)"):
        model.bind({"a": (2, 4)})
    with pytest.raises(nnburst.InvalidArgumentError, match="holds strings"):
        load(models.unary("Identity", [1], object)).bind()


def test_start_then_wait(load, puppet):
    slow = puppet()
    with load(slow.path).bind() as call:
        call.inputs["x"] = HOLD
        call.start()
        with slow.held():
            for second in call.run, call.start:
                with pytest.raises(nnburst.GeneralFailureError, match="already running"):
                    second()
            with pytest.raises(nnburst.MissedDeadlineError):
                call.wait(timeout=0.01)
        call.wait()
        np.testing.assert_array_equal(call.outputs["y"], HOLD + 1)


def test_shared_array_and_its_slices_are_passed_uncopied(load, driver):
    source = models.relu(["n", 100_000])
    model, before = load(source), own_shm_entries()
    frames = nnburst.empty((4, 100_000), "float32")
    [pool] = (name for name in own_shm_entries() - before if name.count("-") == 2)
    frames[...] = np.random.default_rng(0).normal(size=frames.shape)
    for part in frames, frames[1:3], frames[2][None], frames[::2], frames[:0]:
        np.testing.assert_array_equal(model.run(part)["y"], np.maximum(part, 0))
    worker = driver.worker(source.doc_string)
    assert pool in mapped_pools(worker)
    del frames, part
    assert pool not in shm_entries()
    eventually(lambda: pool not in mapped_pools(worker))


def test_small_shared_arrays_share_pools_but_not_bytes(load):
    model, before = load(models.add(1)), own_shm_entries()
    arrays = [nnburst.empty(10) for _ in range(1000)]
    assert len(own_shm_entries() - before) < 10
    for number, array in enumerate(arrays):
        array[...] = number
    assert [model.run(array)["y"][9] for array in arrays[::3]] == list(range(1, 1001, 3))


def test_client_imports_no_engine_and_no_server(driver, saved, transport):
    script = """
        nnburst.load(sys.argv[1], address=sys.argv[2], transport=sys.argv[3]).run([1])
        print([m for m in sys.modules if m.startswith(("onnx", "nnburst_server", "ml_dtypes"))])
    """
    assert run_client(script, saved(models.add(1)), driver.address, transport) == "[]\n"


def test_client_whose_extension_was_not_built(driver, saved):
    script = """
        for name in [name for name in sys.modules if name.startswith("nnburst")]:
            del sys.modules[name]
        sys.modules["nnburst_shared.channel._polling"] = None
        sys.modules["nnburst._calls._copying"] = None
        import nnburst, nnburst_shared.channel.polling as polling
        import warnings
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                model = nnburst.load(sys.argv[1], address=sys.argv[2])
            nnburst.release(nnburst.share("builtins:list", address=sys.argv[2]))
        [warning] = caught
        assert "install a C compiler" in str(warning.message) and warning.filename == "<string>"
        print(polling.is_available(), [int(model.run([n])["y"][0]) for n in range(3)])
    """
    assert driver.status()["polling"]
    assert run_client(script, saved(models.add(1)), driver.address) == "False [1, 2, 3]\n"
