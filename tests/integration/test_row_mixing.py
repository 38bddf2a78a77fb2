"""What a model's graph shows of its rows: that they mix, that they stay apart, or neither."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnburst
from nnburst import hal
from nnburst_server.backends.onnx_runtime.rows import follow_rows
from nnburst_server.backends.rows import RowAxes
from nnburst_shared.contract.types import Interface
from tests.support import onnx_models as models
from tests.support import tflite_models
from tests.support.drivers import cli
from tests.support.needs import need_module, need_opencl
from tests.support.onnx_models import node, value

WEIGHTS = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def on_rows(*nodes, **constants):
    inputs, outputs = [value("x", ["n", 4])], [value("y", ["n", 4])]
    return models.build(nodes, inputs, outputs, w=WEIGHTS, **constants)


def findings(path):
    return follow_rows(path, Interface((), ()), RowAxes({"x": 0}, {"y": 0}))


def reason_for(driver, source, **keywords):
    before = {row["name"] for row in driver.status()["models"]}
    with nnburst.load(source, address=driver.address, max_batch=8, **keywords):
        [row] = [row for row in driver.status()["models"] if row["name"] not in before]
    return row["unbatched_reason"]


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_dynamic_quantisation_keeps_each_callers_scale(load, saved, driver, folder, device):
    if device == "opencl":
        need_opencl()
    path = folder / f"{(plain := saved(on_rows(node('MatMul', ['x', 'w'], ['y'])))).stem}q.onnx"
    need_module("onnxruntime.quantization").quantize_dynamic(plain, path)
    model, session = load(path, max_batch=8, device=device), models.in_process(path)

    def check(step):
        x = WEIGHTS[:1] * (100 if step % 2 else 1)
        np.testing.assert_array_equal(model.run(x)["y"], *session.run(None, {"x": x}))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, range(200)))
    assert "DynamicQuantizeLinear" in driver.model(path.stem)["unbatched_reason"]
    assert "not batched: its DynamicQ" in cli("status", "--address", driver.address).stdout


def reduced(**given):
    axes = ["axes"] if "axes" in given else []
    return on_rows(node("ReduceMean", ["x", *axes], ["m"]), node("Sub", ["x", "m"], ["y"]), **given)


def turned(inner):
    turns = [node("Transpose", [a], [b], perm=[1, 0]) for a, b in ("xa", "by")]
    return on_rows(turns[0], inner, turns[1])


def in_branch(inner):
    body = models.graph([inner], [], [value("b", None)])
    return on_rows(node("If", ["c"], ["y"], then_branch=body, else_branch=body), c=True)


def sliced(axis):
    cut = {"start": [-1], "end": [-99999], "axis": [axis], "step": [-1]}
    return on_rows(node("Slice", ["x", *cut], ["y"]), **cut)


@pytest.mark.parametrize(
    ("model", "blamed"),
    [
        (reduced(), "ReduceMean"),
        (reduced(axes=[0]), "ReduceMean"),
        (reduced(axes=[-1]), ""),
        (on_rows(node("Softmax", ["x"], ["y"], axis=-2)), "Softmax"),
        (on_rows(node("Softmax", ["x"], ["y"])), ""),
        (turned(node("Softmax", ["a"], ["b"])), "Softmax"),
        (turned(node("Softmax", ["a"], ["b"], axis=0)), ""),
        (in_branch(node("Softmax", ["x"], ["b"], axis=0)), "Softmax"),
        (in_branch(node("Softmax", ["x"], ["b"], axis=1)), ""),
        (on_rows(node("CumSum", ["x", "axis"], ["y"]), axis=0), "CumSum"),
        (on_rows(node("LayerNormalization", ["x", "s"], ["y"], axis=0), s=WEIGHTS[0]), "LayerNorm"),
        (on_rows(node("LayerNormalization", ["x", "s"], ["y"]), s=WEIGHTS[0]), ""),
        (on_rows(node("Gemm", ["x", "x"], ["g"], transB=1), node("MatMul", "gx", "y")), "Gemm"),
        (on_rows(node("Gather", ["x", "i"], ["g"]), node("Add", "xg", "y"), i=0), "Gather"),
        (on_rows(node("Softmax", ["w"], ["s"], axis=0), node("MatMul", "xs", "y")), ""),
        (sliced(0), "Slice"),
        (sliced(1), ""),
        (on_rows(node("Slice", "xsea", "y"), s=[0], e=[10**9], a=[0]), ""),
    ],
)
def test_onnx_operators(model, blamed, saved):
    path, x = saved(model), WEIGHTS[:3]
    session = models.in_process(path)
    apart = np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])
    assert np.allclose(apart, *session.run(None, {"x": x}), atol=1e-6) == (not blamed)
    assert blamed in (found := findings(path).unbatched_reason) and bool(found) == bool(blamed)


def reshaped(*shapes, between=()):
    """Reshapes to the first shape, runs an operator on that, and reshapes to the second."""
    nodes = node("Reshape", "xs", "a"), *(between or [node("Relu", "a", "b")])
    return on_rows(*nodes, node("Reshape", "bt", "y"), **dict(zip("st", shapes, strict=True)))


COUNT = node("Shape", "x", "n", end=1)


@pytest.mark.parametrize(
    ("model", "are_apart"),
    [
        (on_rows(node("Gemm", "xw", "g"), node("RandomNormalLike", "g", "y")), True),
        (turned(node("Softmax", "a", "b", axis=0)), True),
        (reshaped([-1, 2], [-1, 4], between=[node("Softmax", "a", "b")]), True),
        (
            on_rows(
                node("Shape", "x", "s"),
                node("Expand", "vs", "e"),
                node("Add", "xe", "y"),
                v=WEIGHTS[0],
            ),
            True,
        ),
        (reshaped([2, -1], [-1, 4], between=[node("Softmax", "a", "b", axis=0)]), False),
        (on_rows(node("Transpose", "x", "t"), node("Reshape", "ts", "y"), s=[-1, 4]), False),
        (on_rows(COUNT, node("Cast", "n", "c", to=1), node("Div", "xc", "y")), False),
        (on_rows(node("Pad", "xp", "y"), p=[1, 0, -1, 0]), False),
        (on_rows(node("Squeeze", "x", "y")), False),
    ],
)
def test_onnx_rows_are_shown_apart_or_left_in_doubt(model, are_apart, saved):
    found = findings(saved(model))
    assert (found.unbatched_reason, found.are_apart) == ("", are_apart)


AXIS = st.integers(-2, 1)
SHAPES = [-1, 4], [4, -1], [-1, 2], [2, -1], [0, -1], [-1, 1], [1, -1]
STEPS = st.one_of(
    st.tuples(
        st.sampled_from(["Softmax", "LpNormalization"]),
        st.none(),
        st.fixed_dictionaries({"axis": AXIS}),
    ),
    st.tuples(st.just("CumSum"), AXIS, st.just({})),
    st.tuples(st.just("ReduceSum"), st.tuples(AXIS), st.just({})),
    st.tuples(st.just("Reshape"), st.sampled_from(SHAPES), st.just({})),
    st.tuples(st.just("Gather"), st.just([-1, 0]), st.fixed_dictionaries({"axis": AXIS})),
    st.tuples(st.sampled_from(["Transpose", "Tanh"]), st.none(), st.just({})),
    st.tuples(st.just("Flatten"), st.none(), st.fixed_dictionaries({"axis": st.integers(0, 2)})),
    st.tuples(st.sampled_from(["Add", "MatMul"]), st.sampled_from("xw"), st.just({})),
    st.tuples(st.just("Concat"), st.just("x"), st.fixed_dictionaries({"axis": AXIS})),
)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(STEPS, min_size=1, max_size=5))
def test_what_is_shown_apart_is_apart(tmp_path_factory, steps):
    nodes, constants, names = [], {}, ["x", *(f"v{n}" for n in range(len(steps) - 1)), "y"]
    for (kind, other, attributes), read, written in zip(steps, names, names[1:], strict=False):
        if other is not None and not isinstance(other, str):
            constants[f"c{written}"], other = other, f"c{written}"
        nodes.append(node(kind, [read, other] if other else [read], [written], **attributes))
    model = models.build(nodes, [value("x", ["n", 4])], [value("y", None)], w=WEIGHTS, **constants)
    if findings(
        path := models.save(model, tmp_path_factory.getbasetemp() / "chain.onnx")
    ).are_apart:
        session, x = models.in_process(path), np.concatenate([WEIGHTS, -WEIGHTS.T[:2]])
        apart = [session.run(None, {"x": part})[0] for part in (x[:1], x[1:3], x[3:])]
        np.testing.assert_allclose(np.concatenate(apart), *session.run(None, {"x": x}), atol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_litert_and_graphs(driver, axis):
    need_module("ai_edge_litert")
    rows = {"shape": [1, 4], "shapeSignature": [-1, 4]}
    tensors = [rows, np.int32([axis]), rows]
    tflite = tflite_models.chain(tensors, [("REVERSE_V2", [0, 1], [2])], [0], [2])
    builder = hal.ModelBuilder()
    x = builder.input("x", [-1, 4])
    graph = builder.build({"y": builder.softmax(x, axis=axis, out=hal.tensor([-1, 4]))})
    for source, name in (tflite, "REVERSE_V2"), (graph, "SOFTMAX"):
        assert (name in (found := reason_for(driver, source))) == bool(found) == (axis == 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_pytorch_operators(driver):
    torch = need_module("torch")
    attention = torch.nn.MultiheadAttention(4, 2).eval()
    by_row = torch.nn.MultiheadAttention(4, 2, batch_first=True).eval()
    for forward, mixes in [
        (lambda self, x: x - x.mean(0), True),
        (lambda self, x: x / x.abs().max(), True),
        (lambda self, x: x / x.shape[0], True),
        (lambda self, x: x.transpose(0, 2).softmax(-1).transpose(0, 2), True),
        (lambda self, x: x.flip(0), True),
        (lambda self, x: self.norm(x), True),
        (lambda self, x: self.attention(x, x, x, need_weights=False)[0], True),
        (lambda self, x: self.by_row(x, x, x, need_weights=False)[0], False),
        (lambda self, x: (x - x.mean(1, keepdim=True)).flatten(0, 1).softmax(1).view_as(x), False),
    ]:
        module = type("Network", (torch.nn.Module,), {"forward": forward})()
        module.attention, module.by_row = attention, by_row
        module.norm = torch.nn.BatchNorm1d(3, track_running_stats=False)
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        program = torch.export.export(module, (torch.ones(5, 3, 4),), dynamic_shapes=shapes)
        torch.export.save(program, content := io.BytesIO())
        assert bool(reason_for(driver, content.getvalue())) == mixes, program


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_functional", [False, True])
def test_pytorch_rows_are_shown_apart_or_left_in_doubt(is_functional):
    torch = need_module("torch")
    from nnburst_server.backends.pytorch import rows

    def policy(self, x):
        logits = self.head(self.body(x).view(x.size(0), -1))
        return torch.distributions.Categorical(logits=logits, validate_args=False).sample()

    def written_through_a_view(self, x):
        (y := x.clone()).view(4, -1).mul_(torch.arange(4.0)[:, None])
        return y

    nn = torch.nn
    for forward, are_apart in [
        (policy, True),
        (lambda self, x: self.memory(x)[0][:, -1], True),
        (lambda self, x: torch.cat([x.new_ones(x.shape[0], 1, 4), x], 1).amax(1), True),
        (lambda self, x: x + torch.arange(x.shape[0])[:, None, None], False),
        (lambda self, x: x * torch.full((), x.shape[0]), False),
        (lambda self, x: x.transpose(0, 1).reshape(x.shape), False),
        (lambda self, x: x[x[:, 0, 0].argsort(dim=-1)], False),
        (lambda self, x: self.body[0](x.transpose(0, 2)).transpose(0, 2), False),
        (written_through_a_view, False),
    ]:
        module = type("Network", (nn.Module,), {"forward": forward})()
        convolution = nn.Conv1d(3, 3, 3, padding=1)
        module.body = nn.Sequential(convolution, nn.BatchNorm1d(3), nn.ReLU(), nn.MaxPool1d(2))
        module.head, module.memory = nn.Linear(6, 2), nn.LSTM(4, 2, batch_first=True)
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        program = torch.export.export(module.eval(), (torch.ones(5, 3, 4),), dynamic_shapes=shapes)
        program = program.run_decompositions() if is_functional else program
        x = program.graph.find_nodes(op="placeholder")[-1].meta["val"]
        assert rows.follow_rows(program.graph_module, x.shape[:1]).are_apart == are_apart, program
