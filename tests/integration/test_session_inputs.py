"""A session in the driver takes what onnxruntime takes, and refuses what it refuses."""

import queue
from decimal import Decimal

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import nnburst
from tests.support import onnx_models as models
from tests.support.onnx_models import node, value
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on lossy casts.
NUMBERS = [np.dtype(code).name for code in "?bBhHiIlLefd"]
X = np.float32([[1, 2, 3], [4, 5, 6]])
SCALARS = [
    *(0, -1, 300, 2**31, 2**63, 2**70, True, 1.7, -0.5, 1e300, np.nan, np.inf, 1j, Decimal("2.5")),
    *(None, "3", "é", "", b"4", np.str_("5"), np.float32(0.1), np.float64(300.5), np.int8(-1)),
    *(np.dtype(name).type(3) for name in NUMBERS),
]
INPUTS = [
    *([scalar] for scalar in SCALARS),
    *([[scalar, 1], (2, scalar)] for scalar in SCALARS),
    *(np.array([scalar, "a"], object) for scalar in SCALARS),
    *(X.astype(name) for name in (*NUMBERS, "longlong", "longdouble", "complex64", "U3", "S4")),
    *([X[0].astype(name)] * 2 for name in ("int64", "float64", "U3", "S4")),
    *(X.T, X[::-1, ::2], np.broadcast_to(X[0], (2, 3)), X[:0], np.array(X[0, 0])),
    *(np.ma.masked_equal(X, 2), np.array(None), np.array("a"), np.array([[None, 1], [2, 3]]).T),
    *(np.array(["a\0b"]), np.array(["a\0b"], object), np.array([b"a\0b"]), np.array([b"a"], "V2")),
    *(np.array(["\ud800"], object), np.zeros(1, "M8[s]"), np.array(["a"], "T")),
    *([], [[]], [[1], [2, 3]], [{1: 2}], (1, 2), range(2), 1, np.float32(1), "a", None),
    *({}, {1: 2.0}, memoryview(X)),
]


@pytest.fixture(params=["patched", "nnburst.InferenceSession"])
def way(request):
    return request.param


@pytest.fixture
def new_session(driver, way):
    def new_session(model, options=None, on=driver, **keywords):
        if way != "patched":
            return nnburst.InferenceSession(model, options, address=on.address)
        with nnburst.patch_onnxruntime(address=on.address, **keywords):
            return engines(model, options)

    return new_session


def engines(model, options=None):
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def exactly(result):
    if isinstance(result, np.ndarray):
        return result.dtype.name, result.shape, result.tolist()
    return list(map(exactly, result)) if isinstance(result, list) else result


def outcome(action, *arguments):
    """Its result as text, which shows types too. For an error, the engine's class."""
    try:
        return repr(exactly(action(*arguments)))
    except Exception as error:
        kind = getattr(error, "engine_class", type(error))
        return InvalidArgument if issubclass(kind, ValueError) else kind  # Ours is both.


def differences(ours, theirs, feeds, may_take_more):
    found = []
    for feed in feeds:
        own, expected = (outcome(session.run, None, feed) for session in (ours, theirs))
        takes_more = may_take_more and isinstance(own, str) and not isinstance(expected, str)
        if own != expected and not takes_more:
            found.append((feed, own, expected))
    return found


@pytest.mark.parametrize("dtype", [*NUMBERS, "object"])
def test_tensors(new_session, way, dtype):
    model = models.unary("Identity", None, dtype).SerializeToString()
    feeds = [{"x": given} for given in INPUTS]
    assert not differences(new_session(model), engines(model), feeds, way != "patched")


def test_sequences_maps_and_optionals(new_session, way):
    model, row = models.structures().SerializeToString(), X[:1]
    numbers = 1, True, np.int8(2), Decimal(2), np.array(2.0), np.nan, 1e300, "1", None
    choices = {
        "list": [[], [X.T], (X,), X, [X.tolist()], [X, X.astype(float)], [None], None],
        "map": [
            *({"b": number} for number in numbers),
            *({"b": 1, 2: 3}, {"b": 1, (1, 2): 3}, {np.str_("é"): 1}, {1: 2.0}, {}, [{"b": 1}]),
        ],
        "maybe": [[[1]], [[np.int8(1), None, "2"]], [X[0]], X.astype(float), None],
    }
    base = {"list": [row], "map": {"b": 1.0}}
    feeds = [base | {name: given} for name, values in choices.items() for given in values]
    assert not differences(new_session(model), engines(model), feeds, way != "patched")


def test_a_sequence_of_strings(new_session):
    ends = ([onnx.helper.make_tensor_sequence_value_info(name, 8, None)] for name in "xy")
    model = models.build([node("Identity", ["x"], ["y"])], *ends).SerializeToString()
    feeds = [{"x": [np.array([None, b"a", np.nan, 1]), np.array(["b\0c"])]}]
    assert not differences(new_session(model), engines(model), feeds, False)


def test_nnbursts_session_also_takes_what_a_model_does(driver):
    model = models.unary("Identity", None, "int64").SerializeToString()
    session = nnburst.InferenceSession(model, address=driver.address)
    for given in np.int32([1, 2]), (1, 2), range(1, 3):
        assert session.run(None, {"x": given})[0].tolist() == [1, 2]


def test_bytes_that_fill_their_array_end_there(new_session):
    """The engine reads on into the next item, or past the array's end."""
    session = new_session(models.unary("Identity", None, object).SerializeToString())
    assert session.run(None, {"x": np.array([b"ab", b"cd"])})[0].tolist() == ["ab", "cd"]


def test_run_async_has_converted_its_inputs_when_it_returns(new_session):
    model = models.unary("Neg", None).SerializeToString()
    (options := ort.SessionOptions()).intra_op_num_threads = 2
    calls = queue.Queue()
    for session in engines(model, options), new_session(model, options):
        for given in [1, 2], np.float32([1, 0, 2])[::2]:
            session.run_async(None, {"x": given}, lambda results, *_: calls.put(results), None)
            given[0] = 9
            assert calls.get(timeout=PATIENCE)[0].tolist() == [-1, -2]
        with pytest.raises(RuntimeError):
            session.run_async(None, {"x": [[1], [2, 3]]}, print, None)


def bound(session, bind, change=lambda: None):
    """What happens as `bind` is applied, and then in each of two runs."""
    binding = session.io_binding()
    binding.bind_output("y")

    def run():
        change()
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    if (binding_outcome := outcome(bind, binding)) != "None":
        return binding_outcome
    return outcome(run), outcome(run)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[1:],
        lambda x: x[:, ::2],
        lambda x: x[::-1],
        lambda x: x.T,
        lambda x: x[:1].T,
        lambda x: x[0, 0, ...],
        lambda x: np.broadcast_to(x[0], (2, 3)),
        lambda x: np.ma.masked_equal(x, 2, copy=False),
        lambda x: x.astype(float),
        lambda x: x.tolist(),
    ],
)
@pytest.mark.parametrize("as_value", [False, True])
def test_an_array_that_changes_after_it_is_bound(new_session, view, as_value):
    def play(session):
        given = view(x := X.copy())

        def bind(binding):
            if as_value:
                return binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(given))
            return binding.bind_cpu_input("x", given)

        def change():
            x[...] += 1
            x.resize(6, refcheck=False)  # In place, and of the same size.

        return bound(session, bind, change)

    model = models.unary("Neg", None).SerializeToString()
    assert play(new_session(model)) == play(engines(model))


def test_what_can_be_bound(new_session):
    nodes = [node("Add", ["x", "w"], ["y"]), node("Identity", ["text"], ["same"])]
    inputs = [value("x", None), value("w", [1])]
    plain = models.build(nodes[:1], inputs, [value("y", None)], w=np.float32([1]))
    texts = models.unary("Identity", None, object)
    as_value, room = ort.OrtValue.ortvalue_from_numpy, np.zeros_like(X)

    def after_x(method, *arguments):
        return lambda b: b.bind_cpu_input("x", X) or getattr(b, method)(*arguments)

    cases = [
        (texts, lambda binding: binding.bind_cpu_input("x", np.array(["a"], object))),
        (plain, lambda binding: None),
        (plain, after_x("bind_cpu_input", "w", X[0, 2:])),
        (plain, after_x("bind_cpu_input", "x", 2 * X)),
        (plain, after_x("bind_cpu_input", "other", X)),
        (plain, after_x("bind_ortvalue_input", "other", as_value(X))),
        (plain, after_x("bind_input", "other", "cpu", 0, np.float32, X.shape, X.ctypes.data)),
        (plain, after_x("bind_output", "other")),
        (plain, after_x("bind_output", "other", "cpu", 0, np.float32, X.shape, room.ctypes.data)),
        (plain, after_x("bind_ortvalue_output", "other", as_value(room))),
        (plain, after_x("clear_binding_inputs")),
    ]
    for number, (model, bind) in enumerate(cases):
        content = model.SerializeToString()
        assert bound(new_session(content), bind) == bound(engines(content), bind), number


AFFINITIES = "session.intra_op_thread_affinities"
OPTIONS = [
    *({"intra_op_num_threads": count} for count in (-1, -5, 0, 1, 3)),
    *(
        {"inter_op_num_threads": count, "execution_mode": ort.ExecutionMode.ORT_PARALLEL}
        for count in (-1, 0, 3)
    ),
    *(
        {"intra_op_num_threads": count, AFFINITIES: cores}
        for count, cores in [
            *((1, "1"), (2, "1"), (4, "1;2;1"), (4, "1-2;1,2;999;"), (40, ";".join("1" * 39))),
            *((4, "1;2"), (2, "1;2"), (4, "1;2;x"), (4, "1;2;0"), (3, "")),
        ]
    ),
    *({"log_severity_level": level} for level in (-1, 4, 9)),
    {"log_verbosity_level": -3, "logid": "é"},
    {"use_deterministic_compute": True, "enable_mem_reuse": False, "enable_mem_pattern": False},
    {"execution_order": ort.ExecutionOrder.PRIORITY_BASED},
    {"optimized_model_filepath": "/no/such/folder/model.onnx"},
    {"session.intra_op.allow_spinning": "0", "session.force_spinning_stop": "0"},
    {"session.dynamic_block_base": "x", "intra_op_num_threads": 2},
    {"session.load_model_format": "ORT"},
    {"session.use_env_allocators": "1", "unknown.key": "", "session.disable_prepacking": "yes"},
    {"session.disable_cpu_ep_fallback": "1"},
]


def session_options(fields):
    options = ort.SessionOptions()
    for name, given in fields.items():
        if "." in name:
            options.add_session_config_entry(name, given)
        else:
            setattr(options, name, given)
    return options


@pytest.mark.parametrize(("way", "budget"), [("patched", 2), ("nnburst.InferenceSession", 1)])
def test_option_values(new_session, start_driver, budget):
    own, model = start_driver("--threads", str(budget)), models.relu([2]).SerializeToString()

    def play(make, fields, **keywords):
        return outcome(
            lambda: make(model, session_options(fields), **keywords).run(None, {"x": [-1, 1]})
        )

    found = [(f, play(new_session, f, on=own), play(engines, f)) for f in OPTIONS]
    assert not [entry for entry in found if entry[1] != entry[2]]


@pytest.mark.parametrize("threads", [None, 1, 2, 8])
def test_affinities_fit_the_threads_that_a_model_gets(driver, threads):
    model = models.relu([2]).SerializeToString()
    options = session_options({"intra_op_num_threads": 4, AFFINITIES: "1;1;1"})
    with nnburst.patch_onnxruntime(address=driver.address, threads=threads):
        assert engines(model, options).run(None, {"x": [-1, 1]})[0].tolist() == [0, 1]
    keywords = {"threads": threads, "options": {AFFINITIES: "1;1;1"}}
    with nnburst.load(model, address=driver.address, **keywords) as loaded:
        assert loaded.run([-1, 1])["y"].tolist() == [0, 1]
