"""A model whose operators mix rows runs its requests apart."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnburst
from nnburst import hal
from nnburst_server.backends.onnx_runtime.rows import row_mixing
from tests.support import onnx_models as models
from tests.support import tflite_models
from tests.support.drivers import cli
from tests.support.needs import need_module, need_opencl
from tests.support.onnx_models import node, value

WEIGHTS = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def on_rows(*nodes, **constants):
    inputs, outputs = [value("x", ["n", 4])], [value("y", ["n", 4])]
    return models.build(nodes, inputs, outputs, w=WEIGHTS, **constants)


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
    ],
)
def test_onnx_operators(model, blamed, saved):
    path, x = saved(model), WEIGHTS[:3]
    session = models.in_process(path)
    apart = np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])
    assert np.allclose(apart, *session.run(None, {"x": x}), atol=1e-6) == (not blamed)
    assert blamed in (found := row_mixing(path, {"x": 0})) and bool(found) == bool(blamed)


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
