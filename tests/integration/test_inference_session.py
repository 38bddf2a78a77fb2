"""nnburst.InferenceSession, beside onnxruntime's."""

import pickle
import queue
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest

import nnburst
from nnburst_server import native
from tests.support import onnx_models as models
from tests.support.drivers import run_client
from tests.support.needs import need
from tests.support.onnx_models import node, value
from tests.support.waiting import PATIENCE

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def address(driver, monkeypatch):
    monkeypatch.setenv("NNBURST_ADDRESS", driver.address)


@pytest.fixture
def path(saved):
    model = models.build(
        [
            node("Add", ["x", "w"], ["sum"]),
            node("Cast", ["x"], ["text"], to=8),
            node("Size", ["x"], ["n"]),
        ],
        [value("x", ["rows", None]), value("w", [1])],
        [value("sum", ["rows", None]), value("text", None, object), value("n", [], "int64")],
        w=np.ones(1, np.float32),
    )
    model.producer_name, model.model_version = "tests", 3
    model.metadata_props.add(key="character", value="a\nb")
    return saved(model)


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_it_answers_as_the_engine_does(path, form):
    ours, theirs = (
        kind(form(path), providers=["CPUExecutionProvider"])
        for kind in (nnburst.InferenceSession, ort.InferenceSession)
    )
    for method in "get_inputs", "get_outputs", "get_overridable_initializers":
        described = [
            [(a.name, a.type, a.shape) for a in getattr(s, method)()] for s in (ours, theirs)
        ]
        assert described[0] == described[1]
    for name, found in vars(ours.get_modelmeta()).items():
        assert found == getattr(theirs.get_modelmeta(), name)
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()
    assert isinstance(ours.get_session_options(), ort.SessionOptions)
    for names, feeds in [
        (None, {"x": X}),
        ([], {"x": X.tolist()}),
        (["n", "sum", "n"], {"x": X, "w": X[1, :1]}),
        (["sum"], {"x": ort.OrtValue.ortvalue_from_numpy(X)}),
    ]:
        found, expected = (s.run(names, feeds, ort.RunOptions()) for s in (ours, theirs))
        assert type(found) is list
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)


def test_session_options_reach_the_engine(path, folder, monkeypatch, driver):
    monkeypatch.chdir(folder)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.optimized_model_filepath = "optimised.bin"
    options.add_session_config_entry("session.save_model_format", "ORT")
    session = nnburst.InferenceSession(path, options)
    assert session.get_session_options() is options
    assert (folder / "optimised.bin").read_bytes()[4:8] == b"ORTM"
    same, other = (
        nnburst.InferenceSession(path, sess_options=options),
        nnburst.InferenceSession(path),
    )
    assert [model["name"] for model in driver.status()["models"]].count(path.stem) == 2
    assert same.run(["n"], {"x": X}) == other.run(["n"], {"x": X}) == [6]


def test_providers_that_the_driver_lacks_are_passed_over_with_a_warning(path):
    with pytest.warns(UserWarning, match="no provider 'NoSuchExecutionProvider'"):
        session = nnburst.InferenceSession(
            path, providers=[("NoSuchExecutionProvider", {"a": 1}), "CPUExecutionProvider"]
        )
    session.set_providers(["CPUExecutionProvider"], [{}])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert pickle.loads(pickle.dumps(session)).run(["n"], {"x": X}) == [6]


def test_what_it_cannot_honour_raises(path):
    session, choosing = nnburst.InferenceSession(path), ort.SessionOptions()
    choosing.set_provider_selection_policy_delegate(lambda devices, *_: devices)
    for attempt in (
        session.enable_fallback,
        lambda: session.io_binding().bind_output("sum", "cuda"),
        lambda: session.run_with_ort_values(["text"], {"x": ort.OrtValue.ortvalue_from_numpy(X)}),
        lambda: nnburst.InferenceSession(path, choosing),
    ):
        with pytest.raises(nnburst.InvalidArgumentError, match="cannot honour"):
            attempt()
    assert session.run(["n"], {"x": X}) == [6]


@pytest.mark.parametrize("first", ["nnburst", "onnxruntime"])
def test_additions_are_seen_whichever_was_imported_first(saved, first):
    script = f"""
import {first}, sys, numpy as np, onnxruntime as ort, nnburst
options = ort.SessionOptions()
options.add_initializer("amount", value := ort.OrtValue.ortvalue_from_numpy(np.float32([5])))
print(nnburst.InferenceSession(sys.argv[1], options).run(None, {{"x": [1]}})[0])
"""
    command = [sys.executable, "-Werror", "-c", script, saved(models.add([1]))]
    assert subprocess.check_output(command, text=True) == "[6.]\n"


EARLY_OPTIONS = """
import os, sys, numpy as np, onnxruntime as ort
os.chdir(sys.argv[2])
five = ort.OrtValue.ortvalue_from_numpy(np.float32([5]))
(content := ort.AdapterFormat()).set_parameters({"w": five})
content.export_adapter("adapter")
(adapter := ort.LoraAdapter()).Load("adapter")
policy = ort.OrtExecutionProviderDevicePolicy.PREFER_CPU
plain = {
    "nothing": "",
    "attributes": "o.intra_op_num_threads = 1; o.logid = 'a long name of a log'; "
        "o.log_severity_level = 3; o.optimized_model_filepath = 'a/../optimised.onnx'",
    "entries": "o.add_session_config_entry('session.disable_prepacking', '1'); "
        "o.add_session_config_entry('session.intra_op.allow_spinning', '0')",
    "run": "r.logid = 'mine'; r.terminate = True; r.terminate = False",
    "run entry": "r.add_run_config_entry('disable_synchronize_execution_providers', '1')",
}
hidden = {
    "initialiser": "o.add_initializer('w', five)",
    "external": "o.add_external_initializers(['w'], [five])",
    "files": "o.add_external_initializers_from_files_in_memory(['w'], [adapter_bytes], [4])",
    "by name": "o.add_free_dimension_override_by_name('rows', 1)",
    "by denotation": "o.add_free_dimension_override_by_denotation('DATA_BATCH', 1)",
    "unknown entry": plain["entries"] + "; o.add_session_config_entry('my.key', '1')",
    "library": "o.register_custom_ops_library(sys.argv[3])",
    "policy": "o.set_provider_selection_policy(policy)",
    "delegate": "o.set_provider_selection_policy_delegate(lambda devices, *_: devices)",
    "provider": "o.add_provider_for_devices(ort.get_ep_devices()[:1], {})",
    "adapter": "r.add_active_adapter(adapter)",
    "unknown run entry": "r.add_run_config_entry('my.key', '1')",
}
os.mkdir("a")
adapter_bytes, made = np.zeros(4, np.uint8), {}
class Mine(ort.SessionOptions):
    pass
for name, code in (plain | hidden | {"later": "", "later adapter": ""}).items():
    made[name] = o, r = Mine() if name == "entries" else ort.SessionOptions(), ort.RunOptions()
    exec(code)

import nnburst
made["later"][0].add_initializer("w", five)
made["later adapter"][1].add_active_adapter(adapter)
nnburst.patch_onnxruntime()
for make in nnburst.InferenceSession, ort.InferenceSession:
    found = {}
    for name, (o, r) in made.items():
        try:
            found[name] = make(sys.argv[1], o).run(["y"], {"x": [1]}, r)[0].item()
        except nnburst.InvalidArgumentError as error:
            found[name] = "import nnburst first" in str(error) and "refused"
    expected = dict.fromkeys(plain, 2) | dict.fromkeys([*hidden, "later adapter"], "refused")
    assert found == expected | {"later": 6}, found
"""


def test_options_from_before_the_import_are_honoured_or_refused(saved, folder):
    need(library := native.path(), "the C extensions, one of which the engine takes as a library")
    ends = [value("x", ["rows"])], [value("y", ["rows"])]
    path = saved(models.build([node("Add", ["x", "w"], ["y"])], *ends, w=np.float32([1])))
    subprocess.run([sys.executable, "-c", EARLY_OPTIONS, path, folder, library], check=True)


def test_the_options_of_an_engines_session_keep_their_additions(saved):
    path, options = saved(models.add([1])), ort.SessionOptions()
    options.add_initializer("amount", five := ort.OrtValue.ortvalue_from_numpy(np.float32([5])))
    for given, amount in (None, 1), (options, five.numpy()):
        copy = ort.InferenceSession(path, given).get_session_options()
        assert nnburst.InferenceSession(path, copy).run(None, {"x": [1]})[0] == 1 + amount


def test_it_needs_no_engine_in_the_client(path):
    script = """
        print(nnburst.InferenceSession(sys.argv[1]).run(["n"], {"x": [[1, 2]]})[0])
        print("onnxruntime" in sys.modules)
    """
    assert run_client(script, path).split() == ["2", "False"]


def test_run_async_calls_back(path):
    session, calls = nnburst.InferenceSession(path), queue.Queue()
    for feeds in {"x": X}, {}:
        session.run_async(["n"], feeds, lambda *arguments: calls.put(arguments), "mine")
        results, user_data, error = calls.get(timeout=PATIENCE)
        assert (results, user_data, bool(error)) == ([6] if feeds else [], "mine", not feeds)


def test_a_third_party_library_works_unmodified():
    script = """
        import onnxruntime
        if sys.argv[1] == "nnburst":
            onnxruntime.InferenceSession = nnburst.InferenceSession
        from magika import Magika
        from nnburst.cli.control import read_status
        magika = Magika()
        for path in "README.md", "setup.py", "Makefile":
            result = magika.identify_bytes(open(path, "rb").read())
            print(result.output.label, round(result.score, 4))
        models = read_status(os.environ["NNBURST_ADDRESS"].removeprefix("unix:"))["models"]
        print(sum(model["executions"] for model in models if model["name"] == "model"))
    """
    *theirs, none = run_client(script, "engine").splitlines()
    *ours, count = run_client(script, "nnburst").splitlines()
    assert ours == theirs and ours[1].startswith("python") and (none, count) == ("0", "3")
