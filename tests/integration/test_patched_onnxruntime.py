"""onnxruntime's documented API: each scenario gives the same, patched and unpatched."""

import json
import os
import pickle
import queue
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession, RunOptions, SessionOptions
from onnxruntime.capi import onnxruntime_pybind11_state as native

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import run_client
from tests.support.onnx_models import node, value
from tests.support.waiting import PATIENCE, eventually, in_thread

X = np.float32([[1, 2, 3], [4, 5, 6]])
CPU = "CPUExecutionProvider"
as_value = ort.OrtValue.ortvalue_from_numpy
SCENARIOS = []
scenario = SCENARIOS.append


def network():
    """y = x * k + w, where a call may override w; and z = -x."""
    nodes = [
        node("Mul", ["x", "k"], ["p"]),
        node("Add", ["p", "w"], ["y"]),
        node("Neg", ["x"], ["z"]),
    ]
    outputs = [value(name, ["rows", 3]) for name in "yz"]
    constants = {"k": np.float32([2, 2, 2]), "w": np.float32([1])}
    model = models.build(nodes, [value("x", ["rows", 3]), value("w", ["n"])], outputs, **constants)
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.producer_name = "tests"
    return model


NETWORK = network().SerializeToString()


def noise(shape, **attributes):
    nodes = [node("RandomNormalLike", ["x"], ["y"], **attributes)]
    return models.build(nodes, [value("x", shape)], [value("y", shape)])


def failure(action, *arguments, **keywords):
    """The engine's class of the error."""
    with pytest.raises(Exception) as caught:
        action(*arguments, **keywords)
    assert not isinstance(caught.value, Warning)
    return getattr(caught.value, "engine_class", caught.type)


def described(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(arg.name, arg.type, arg.shape) for arg in side] for side in sides]


def with_options(source=NETWORK, **calls):
    options = SessionOptions()
    for method, arguments in calls.items():
        getattr(options, method)(*arguments)
    return InferenceSession(source, options)


@scenario
def descriptions():
    session = InferenceSession(NETWORK)
    infos = *session.get_input_memory_infos(), *session.get_output_memory_infos()
    return [
        described(session),
        described(InferenceSession(models.structures().SerializeToString())),
        session.get_modelmeta().producer_name,
        [(info.name, info.device_id, info.mem_type) for info in infos],
        [device.ep_name for device in session.get_input_epdevices()],
        session.get_session_options().graph_optimization_level,
        session.get_tuning_results(),
        session.set_tuning_results([]),
        session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"}),
        session.end_profiling(),
        session.get_profiling_start_time_ns(),
    ]


@scenario
def providers():
    session = InferenceSession(NETWORK, providers=ort.get_available_providers())
    found = [session.get_providers(), session.get_provider_options(), session.run(None, {"x": X})]
    session.set_providers([CPU], [{}])
    session.disable_fallback()
    session.enable_fallback()
    policy = ort.OrtExecutionProviderDevicePolicy.PREFER_CPU
    others = (
        session,
        with_options(add_provider=(CPU, {})),
        with_options(add_provider_for_devices=(ort.get_ep_devices()[:1], {})),
        with_options(set_provider_selection_policy=(policy,)),
    )
    return found, [(other.get_providers(), other.run(["z"], {"x": X})) for other in others]


@scenario
def runs():
    session = InferenceSession(NETWORK)
    feeds = {"x": X.tolist()}, {"x": X, "w": None}, {"x": as_value(X), "w": X[0]}, {"x": X[::-1]}
    return [session.run(names, feed) for feed in feeds for names in (None, [], ["z", "y", "z"])]


@scenario
def structures():
    session = InferenceSession(models.structures().SerializeToString())
    return session.run(None, {"list": [X], "map": {"b": 1.0}}), failure(
        session.run, None, {"list": [X.astype(float)], "map": {"b": 1.0}}
    )


@scenario
def errors_of_runs():
    run = InferenceSession(NETWORK).run
    bad = {}, {"x": X.astype(float)}, {"x": X.astype("f2")}, {"x": X[0]}, {"x": X, "other": X}
    failures = [failure(run, None, feeds) for feeds in (*bad, {"x": X, "w": X[0, :2]})]
    return failures, failure(run, ["other"], {"x": X}), run(None, {"x": X})


@scenario
def errors_of_loading():
    unknown = models.unary("NoSuchOperator", [1]).SerializeToString()
    missing = models.unary("Erf", [1], ml_dtypes.bfloat16).SerializeToString()
    sources = "no/such.onnx", "such.onnx", b"junk", unknown, missing, 7
    cancelled = failure(with_options, set_load_cancellation_flag=(True,))
    return [failure(InferenceSession, source) for source in sources], cancelled


@scenario
def asynchronous_runs():
    (options := SessionOptions()).intra_op_num_threads = 2
    session, calls, feeds = InferenceSession(NETWORK, options), queue.Queue(), {"x": X}
    session.run_async(["y"], feeds, lambda *arguments: calls.put(arguments), "mine")
    return calls.get(timeout=PATIENCE)


@scenario
def ort_values():
    session = InferenceSession(NETWORK)
    results = session.run_with_ort_values(None, {"x": as_value(X)})
    feeds, fetches, kept = native.OrtValueVector(), native.OrtValueVector(), as_value(X)
    feeds.push_back(kept._get_c_value())
    host = ort.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(RunOptions(), ["x"], feeds, ["z"], fetches, [host])
    narrow = InferenceSession(
        models.unary("Cast", [3], result_dtype="int4", to=22).SerializeToString()
    )
    widen = InferenceSession(
        models.unary("Cast", [3], "int4", result_dtype="f", to=1).SerializeToString()
    )
    [packed] = narrow.run_with_ort_values(None, {"x": as_value(X[1])})
    values = *results, *fetches, *widen.run_with_ort_values(None, {"x": packed})
    return [(v.data_type(), v.shape(), v.numpy().copy()) for v in values], type(results[0])


@scenario
def binding_reads_its_inputs_at_each_run():
    session, x, w, y, z = InferenceSession(NETWORK), X.copy(), X[0].copy(), 0 * X, as_value(0 * X)
    binding, found = session.io_binding(), []
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("w", as_value(w))
    binding.bind_ortvalue_output("z", z)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    for _ in range(3):
        x += 1
        w *= 2
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        addresses = [v.data_ptr() for v in binding.get_outputs()] == [z.data_ptr(), y.ctypes.data]
        found.append((y.copy(), z.numpy().copy(), binding.copy_outputs_to_cpu(), addresses))
    return found


@scenario
def binding_that_allocates_its_outputs():
    session, x = InferenceSession(NETWORK), X.copy()
    binding = ort.IOBinding(session)
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    [held], first = binding.get_outputs(), binding.copy_outputs_to_cpu()
    x += 1
    session.run_with_iobinding(binding)
    second = held.numpy().copy()
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", X[:1])
    binding.bind_output("z", "cpu")
    session.run_with_iobinding(binding)
    return first, second, [v.numpy().copy() for v in binding.get_outputs_as_ortvaluevector()]


@scenario
def errors_of_binding():
    session, y = InferenceSession(NETWORK), np.zeros(6)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    found = [failure(session.run_with_iobinding, binding), failure(binding.bind_cpu_input, "q", X)]
    for dtype, shape in (np.float64, [2, 3]), (np.float32, [1, 3]):
        binding.bind_output("y", "cpu", 0, dtype, shape, y.ctypes.data)
        found.append(failure(session.run_with_iobinding, binding))
    return found, y


@scenario
def added_initialisers():
    k = as_value(np.float32([7, 8, 9]))
    path = Path("external.onnx")
    external, _ = (model := network()).graph.initializer
    onnx.external_data_helper.set_external_data(external, "w.bin")
    models.save(model, path)
    content, other = path.read_bytes(), np.float32([3, 4, 5]).view(np.uint8)
    folder = "session.model_external_initializers_file_folder_path", "."
    sessions = [
        with_options(add_initializer=("k", k)),
        with_options(content, add_session_config_entry=folder),
        with_options(path, add_external_initializers=(["k"], [k])),
    ]
    os.remove("w.bin")
    for source in path, content:
        in_memory = ["w.bin"], [other], [other.size]
        sessions.append(with_options(source, add_external_initializers=(["k"], [k])))
        sessions.append(
            with_options(source, add_external_initializers_from_files_in_memory=in_memory)
        )
    return [session.run(["y"], {"x": X}) for session in sessions]


@scenario
def free_dimensions():
    sessions = (
        with_options(add_free_dimension_override_by_name=("rows", 2)),
        with_options(add_free_dimension_override_by_denotation=("DATA_BATCH", 2)),
    )
    return [(described(s), failure(s.run, None, {"x": X[:1]})) for s in sessions]


@scenario
def optimised_model_is_written_each_time():
    foldable = models.build(
        [node("Neg", ["c"], ["d"]), node("Add", ["x", "d"], ["y"])],
        [value("x", [1])],
        [value("y", [1])],
        c=np.float32([1]),
    ).SerializeToString()
    (options := SessionOptions()).optimized_model_filepath = "optimised.onnx"
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    sessions, found = [], []
    for disabled in None, None, {"ConstantFolding"}:
        sessions.append(InferenceSession(foldable, options, disabled_optimizers=disabled))
        found.append([step.op_type for step in onnx.load("optimised.onnx").graph.node])
        os.remove("optimised.onnx")
    return found


@scenario
def config_in_the_model():
    model = network()
    config = {"session_options": {"graph_optimization_level": 0}}
    model.metadata_props.add(key="ort_config", value=json.dumps(config))
    session = InferenceSession(model.SerializeToString(), read_config_from_model=True)
    return session.run(None, {"x": X})


@scenario
def assignment_of_nodes():
    key = "session.record_ep_graph_assignment_info"
    parts = with_options(add_session_config_entry=(key, "1")).get_provider_graph_assignment_info()
    found = [(part.ep_name, [step.op_type for step in part.get_nodes()]) for part in parts]
    return found, failure(InferenceSession(NETWORK).get_provider_graph_assignment_info)


@scenario
def each_profile_has_its_own_runs():
    (options := SessionOptions()).enable_profiling = True
    found, sessions = [], [InferenceSession(NETWORK, options) for _ in range(2)]
    for count, session in enumerate(sessions, 4):
        for _ in range(count):
            session.run(None, {"x": X})
        started, path = session.get_profiling_start_time_ns(), session.end_profiling()
        runs = [e for e in json.loads(Path(path).read_text()) if e["name"] == "model_run"]
        found.append((started > 0, path.startswith("onnxruntime_profile_"), len(runs)))
    return found


@scenario
def adapters():
    session, found = InferenceSession(NETWORK), []
    for amount in 10, 20:
        content, adapter, options = ort.AdapterFormat(), ort.LoraAdapter(), RunOptions()
        content.set_parameters({"w": as_value(w := np.full(3, amount, np.float32))})
        content.export_adapter("a.onnx_adapter")
        adapter.Load("a.onnx_adapter")
        os.remove("a.onnx_adapter")
        options.add_active_adapter(adapter)
        found += [session.run(["y"], feeds, options) for feeds in ({"x": X}, {"x": X, "w": -w})]
        found.append(session.run(["y"], {"x": X}))
    return found


@scenario
def entries_of_run_options_reach_the_engine():
    found = []
    for model, feeds in (
        (NETWORK, {"x": X}),
        (models.unary("Identity", [1], object).SerializeToString(), {"x": ["a"]}),
    ):
        session, options = InferenceSession(model), RunOptions()
        options.logid, options.log_severity_level, options.log_verbosity_level = "mine", 4, 1
        options.only_execute_path_to_fetches = True
        found += [session.run(None, feeds, options) for _ in range(4)]
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "no such device")
        found += [failure(session.run, None, feeds, options), session.run(None, feeds)]
    return found


@scenario
def termination():
    session, options = InferenceSession(models.looping().SerializeToString()), RunOptions()
    options.log_severity_level = 4
    session.run(None, {"n": np.array(1)}, options)
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    found = [failure(session.run, None, {"n": np.array(n)}, options) for n in (10**12, 1)]
    options.terminate = False
    return found, session.run(None, {"n": np.array(3)}, options)


@scenario
def seeded_sessions_each_start_afresh():
    model = noise(["n", 3], seed=3.0).SerializeToString()
    sessions = [InferenceSession(model) for _ in range(2)]
    return [session.run(None, {"x": X}) for session in sessions * 4]


@scenario
def subclasses():
    class Doubling(InferenceSession):
        def __init__(self):
            super().__init__(NETWORK, providers=[CPU])

        def run(self, x):
            return 2 * super().run(["y"], {"x": x})[0]

    session = Doubling()
    return session.run(X), isinstance(session, ort.InferenceSession), type(session) is Doubling


@pytest.mark.parametrize("play", SCENARIOS, ids=lambda play: play.__name__)
def test_patched_is_as_unpatched(play, driver, tmp_path, monkeypatch):
    found = []
    for name in "engine", "driver":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        with nnburst.patch_onnxruntime(address=driver.address) as patch:
            if name == "engine":
                patch.undo()
            found.append(play())
    np.testing.assert_equal(found[1], found[0])


def test_undoing_leaves_each_session_where_it_is(driver, saved):
    path = saved(network())
    before, undo = InferenceSession(path), nnburst.patch_onnxruntime(address=driver.address)
    during = InferenceSession(path)
    undo()
    undo()
    for session in before, during, InferenceSession(path):
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("z")
        session.run_with_iobinding(binding)
        np.testing.assert_equal(binding.copy_outputs_to_cpu(), [-X])
    assert driver.model(path.stem)["executions"] == 1
    del during, session, binding
    eventually(lambda: not driver.model(path.stem))


def test_keywords_are_loads(driver, saved):
    with pytest.raises(nnburst.InvalidArgumentError, match="thread"):
        nnburst.patch_onnxruntime(thread=1)
    with nnburst.patch_onnxruntime(address=driver.address, threads=1, max_batch=4):
        session = InferenceSession(path := saved(models.relu(["n"])))
    assert in_thread(session.run, None, {"x": [-1.0]}).result() == [0]
    assert driver.model(path.stem)["batch_sizes"] == {1: 1}


def test_errors_are_nnbursts_too_and_pickle(driver):
    with nnburst.patch_onnxruntime(address=driver.address):
        with pytest.raises(native.InvalidArgument) as caught:
            InferenceSession(NETWORK).run(None, {"x": X[0]})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, native.InvalidArgument) and str(copy) == str(caught.value)
    assert isinstance(copy, nnburst.InvalidArgumentError)


def test_the_engines_seed(driver, saved):
    script = """
        import onnxruntime as ort
        ort.set_seed(5)
        for _ in range(2):
            print(ort.InferenceSession(sys.argv[1]).run(None, {"x": [0.0, 0.0]}))
            nnburst.patch_onnxruntime(address=sys.argv[2])
    """
    theirs, ours = run_client(script, saved(noise([2])), driver.address).splitlines()
    assert ours == theirs
