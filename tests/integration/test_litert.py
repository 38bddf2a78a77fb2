""".tflite models, against a private interpreter."""

import pickle

import numpy as np
import pytest

import nnburst
from tests.support import tflite_models
from tests.support.drivers import cli, kill
from tests.support.needs import need, need_module
from tests.support.real_models import MODELS

STATEFUL = ["dtln_noise_suppression", "hey_jarvis"]
STATELESS = ["hello_world_float", "kws_ref_model", "mobilenet_v1_0.25_128_quant"]
STATELESS += ["seanet_add0", "split_concat"]


@pytest.fixture(autouse=True)
def engine():
    return need_module("ai_edge_litert").__name__


def path_of(name):
    need((path := MODELS / f"{name}.tflite").exists(), path)
    return path


def private(name):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path_of(name)))
    if interpreter.get_signature_list():
        return lambda feeds: interpreter.get_signature_runner()(**feeds)

    def run(feeds):
        inputs = {d["index"]: feeds[d["name"]] for d in interpreter.get_input_details()}
        for index, array in inputs.items():
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        for index, array in inputs.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return {
            d["name"]: interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()
        }

    return run


def noise(model, seed, batch=1):
    random = np.random.default_rng(seed)
    return {
        spec.name: random.integers(-99, 99, [batch if n < 0 else n for n in spec.shape]).astype(
            spec.dtype
        )
        for spec in model.inputs
    }


@pytest.mark.parametrize("name", STATEFUL + STATELESS)
def test_two_interleaved_clients_each_match_a_private_interpreter(load, name):
    clients = [(load(path_of(name)), private(name)) for _ in range(2)]
    kept = []
    for step in range(12):
        model, reference = clients[step % 2]
        feeds = noise(model, step, batch=1 + step % 3)
        kept.append((model.run(feeds), reference(feeds)))
    for ours, theirs in kept:
        np.testing.assert_equal(ours, theirs)


def test_upstream_references(load):
    for name, file, slack in (
        ("dtln_noise_suppression", "dtln", 2),
        ("seanet_add0", "seanet_add0", 0),
    ):
        model = load(path_of(name))
        with np.load(MODELS / f"reference/{file}.npz") as data:
            given = [data[key] for key in data if key != "golden"]
            feeds = {s.name: x.reshape(s.shape) for s, x in zip(model.inputs, given, strict=True)}
            [result] = model.run(feeds).values()
            assert np.abs(result.ravel().astype(int) - data["golden"].ravel()).max() <= slack


def test_names_quantisation_and_any_source(load, folder):
    (folder / "weights.onnx").write_bytes(content := path_of("kws_ref_model").read_bytes())
    for model in load(content), load(folder / "weights.onnx"):
        [spec] = model.inputs
        assert (spec.name, spec.dtype, spec.shape) == ("input_1", np.int8, (-1, 49, 10, 1))
        assert spec.quantisation == (pytest.approx(0.5847, abs=1e-4), 83)
        assert model.outputs[0].quantisation.zero_point == -128
    sine = load(path_of("hello_world_float"))
    assert sine.inputs[0].quantisation is None
    assert sine.run([[1.0]])["dense_2"] == pytest.approx(0.86304, abs=1e-5)


def test_batch_that_the_model_cannot_take(load):
    model = load(path_of("mobilenet_v1_0.25_128_quant"))
    with pytest.raises(nnburst.InvalidArgumentError, match=r"\(1, 128, 128, 3\), got \(4,"):
        model.run(np.zeros((4, 128, 128, 3), np.uint8))
    assert len(model.run(noise(model, 0))) == 1


def test_several_outputs_are_keyed_by_the_signatures_names(load):
    model = load(tflite_models.three_outputs())
    results = {name: array.item() for name, array in model.run([-3]).items()}
    assert results == {"negated": 3, "size": 3, "squared": 9}
    assert model.run([2], outputs=["squared", "negated"]) == {"squared": 4, "negated": -2}


@pytest.mark.parametrize("has_signature", [False, True])
def test_declared_shapes_are_hints(load, has_signature):
    tensors = [{"shape": [8], "dtype": "bool"}, {"shape": [1, 1], "dtype": "int64"}]
    model = load(tflite_models.chain(tensors, [("WHERE", [0], [1])], [0], [1], has_signature))
    call = model.bind()
    for count in 3, 0, 8, 1, 0:
        call.inputs["t0"] = mask = np.arange(8) < count
        call.run()
        for found in call.outputs["t1"], model.run(mask)["t1"]:
            np.testing.assert_array_equal(found, np.argwhere(mask), strict=True)
    for mask in np.ones(5000, bool), np.eye(3, dtype=bool), np.zeros(8, bool):
        np.testing.assert_array_equal(model.run(mask)["t1"], np.argwhere(mask), strict=True)


@pytest.mark.parametrize("has_signature", [False, True])
def test_scalar_strings(load, has_signature):
    tensors = [{"shape": [], "dtype": "string"}, np.int32([1]), {"shape": [1], "dtype": "string"}]
    model = load(tflite_models.chain(tensors, [("RESHAPE", [0, 1], [2])], [0], [2], has_signature))
    for text in "hello", "", "żółć\0", "long " * 9999:
        assert model.run(text)["t2"].tolist() == [text]


def test_complex_numbers(load):
    tensors = [{"shape": [2], "dtype": "complex64"}, {"shape": [2]}]
    model = load(tflite_models.chain(tensors, [("COMPLEX_ABS", [0], [1])], [0], [1]))
    for _ in range(4):
        assert model.run(np.complex64([3 + 4j, -2j]))["t1"].tolist() == [5, 2]
    assert model.run([3 + 4j, 1])["t1"].tolist() == [5, 1]


def test_options_of_the_interpreter(load):
    content = tflite_models.three_outputs()
    model = load(content, options={"experimental_op_resolver_type": "BUILTIN_REF"})
    assert model.run([2])["squared"] == 4
    for bad in {"experimental_delegates": ["/no/such.so"]}, {"no_such": 1}:
        with pytest.raises(nnburst.InvalidArgumentError, match="such"):
            load(content, options=bad)


def test_several_signatures(load):
    content = tflite_models.two_signatures()
    assert load(content, signature="negate").run([1, -2])["negated"].tolist() == [-1, 2]
    assert load(content, signature="absolute").run([1, -2, -3])["size"].tolist() == [1, 2, 3]
    for keywords in {}, {"signature": "other"}:
        with pytest.raises(nnburst.InvalidArgumentError, match=r"one of \['absolute', 'negate'\]"):
            load(content, **keywords)


@pytest.mark.parametrize("name", STATEFUL)
def test_state_is_the_models_own_and_reset_starts_afresh(load, name):
    model = load(path_of(name))
    call, inputs = model.bind(), [noise(model, step) for step in range(40)]

    def through_call(feeds):
        for key, array in feeds.items():
            call.inputs[key] = array
        call.run()
        return {key: array.copy() for key, array in call.outputs.items()}

    expected = list(map(private(name), inputs))
    for _ in range(2):
        ways = [model.run, through_call] * 20
        np.testing.assert_equal([way(x) for way, x in zip(ways, inputs, strict=True)], expected)
        with pickle.loads(pickle.dumps(model)) as twin:
            with pytest.raises(nnburst.StateLostError, match="pickle"):
                twin.run(inputs[0])
            np.testing.assert_equal(twin.run(inputs[0]), expected[0])
        model.reset()
    with pytest.raises(nnburst.InvalidArgumentError, match="cannot be batched: it has state"):
        load(path_of(name), max_batch=2)


def test_state_lost_in_a_crash_is_reported_once(load, driver, folder):
    name = "dtln_noise_suppression"
    used, unused = (load(path_of(name), threads=1) for _ in range(2))
    feeds = noise(used, 0)
    first = used.run(feeds)
    assert not np.array_equal(*first.values(), *used.run(feeds).values())
    kill(driver.worker(name))
    with pytest.raises(nnburst.StateLostError):
        used.run(feeds)
    np.testing.assert_equal([used.run(feeds), unused.run(feeds)], [first, first])
    kill(driver.worker(name))
    used.reset()
    np.testing.assert_equal(used.run(feeds), first)


def test_cut_off_file_is_named(load, folder):
    (folder / "cut.tflite").write_bytes(tflite_models.two_signatures()[:99])
    with pytest.raises(nnburst.InvalidArgumentError, match=r"cut\.tflite"):
        load(folder / "cut.tflite")


def test_bench(driver):
    result = cli("bench", path_of("kws_ref_model"), "--seconds=0.02", "--address", driver.address)
    assert "\nin-process" in result.stdout


@pytest.mark.parametrize(
    ("module", "extra", "head"),
    [("ai_edge_litert", "tflite", b"....TFL3"), ("torch", "torch", b"PK\3\4")],
)
def test_missing_extra_gives_the_install_command(start_driver, folder, module, extra, head):
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    own = start_driver(prefix=["env", f"PYTHONPATH={folder}"])
    with pytest.raises(nnburst.DeviceUnavailableError, match=rf"pip install '\.\[{extra}\]'"):
        nnburst.load(head, address=own.address)
