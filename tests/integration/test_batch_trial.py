"""A batch never changes an answer, also where the graph does not show what becomes of the rows."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support import tflite_models
from tests.support.needs import need_module, need_opencl
from tests.support.onnx_models import node, value
from tests.support.waiting import eventually

ROWS = ["n", 4]
CLIENTS = 8
COUNT = node("Shape", "x", "n", end=1), node("Cast", "n", "c", to=1)
# It moves each row to the next, and keeps their number.
SHIFT = node("Pad", "xp", "s")
# No rule knows this operator, so the model is tried.
UNCHANGED = node("Pad", "xq", "u")
PADS = {"p": [1, 0, -1, 0], "q": [0, 0, 0, 0]}


def on_rows(*nodes, outputs="y", **constants):
    results = [value(name, ROWS) for name in outputs]
    return models.build(nodes, [value("x", ROWS)], results, **PADS | constants)


def varied(client, step):
    return np.random.default_rng([client, step]).normal(size=(1, 4)).astype(np.float32)


class Crowd:
    """Clients of one model that compare every answer with the engine's."""

    def __init__(self, driver, name, loaded):
        self.driver, self.name, self.loaded = driver, name, loaded

    def call(self, expected, inputs=varied, clients=CLIENTS, atol=1e-5, **keywords):
        def client(number):
            given = [inputs(number, step) for step in range(30)]
            start.wait()  # Checking comes afterwards, or a quick model would never have two calls.
            answers = [self.loaded[number].run(x, **keywords) for x in given]
            for found, right in zip(answers, map(expected, given), strict=True):
                for name, result in found.items():
                    np.testing.assert_allclose(result, right[name], atol=atol, strict=True)

        start = threading.Barrier(clients)
        with ThreadPoolExecutor(clients) as threads:
            list(threads.map(client, range(clients)))
        return self.driver.model(self.name)

    def call_until_stopped(self, *arguments, **keywords):
        reason = eventually(lambda: self.call(*arguments, **keywords)["unbatched_reason"])
        before = batches(self.call(*arguments, **keywords))
        assert batches(self.call(*arguments, **keywords)) == before
        return reason

    def call_until_batched(self, *arguments, **keywords):
        """Far beyond the trial."""
        least = batches(self.driver.model(self.name)) + 40
        eventually(lambda: batches(self.call(*arguments, **keywords)) > least)
        assert not self.driver.model(self.name)["unbatched_reason"]


def batches(row):
    return sum(count for size, count in row["batch_sizes"].items() if size > 1)


@pytest.fixture
def crowd(driver, cleanup):
    def crowd(source, name=None, **keywords):
        if not name:  # With all cores for one execution, one batch runs at a time.
            keywords = {"max_batch": 8, "threads": os.cpu_count()} | keywords
        loaded = [nnburst.load(source, address=driver.address, **keywords) for _ in range(CLIENTS)]
        return Crowd(driver, name or source.stem, list(map(cleanup.enter_context, loaded)))

    return crowd


def engine(path):
    session = models.in_process(path)
    names = [output.name for output in session.get_outputs()]
    return lambda x: dict(zip(names, session.run(None, {"x": x}), strict=True))


def detector(first_extent):
    """Each row is two boxes, whose scores are their first coordinates."""
    nodes = [
        node("Slice", ["x", "zero", "one", "two"], ["first"]),
        node("Transpose", ["first"], ["scores"], perm=[0, 2, 1]),
        node("NonMaxSuppression", ["x", "scores", "two", "overlap", "least"], ["chosen"]),
        node("Gather", ["chosen", "columns"], ["places"], axis=1),
        node("GatherND", ["x", "places"], ["y"]),
    ]
    numbers = {"zero": [0], "one": [1], "two": [2], "columns": [0, 2]}
    limits = {"overlap": np.float32([1]), "least": np.float32([0.5])}
    ends = [value("x", ["batch", 2, 4])], [value("y", [first_extent, 4])]
    return models.build(nodes, *ends, **numbers, **limits)


def camera(client, step):
    """One detection each at first. Later some have none and some two, which adds up alike."""
    boxes = np.full((1, 2, 4), client + 1, np.float32)
    boxes[0, 1 if step < 25 else 2 * (client % 2) :, 0] = 0
    return boxes


@pytest.mark.parametrize("first_extent", ["detections", "batch", None])
@pytest.mark.parametrize("suffix", [".onnx", ".ort"])
def test_detections_are_not_taken_for_rows(crowd, saved, first_extent, suffix):
    path = saved(detector(first_extent))
    if suffix == ".ort":
        (options := ort.SessionOptions()).optimized_model_filepath = str(path.with_suffix(suffix))
        ort.InferenceSession(path, options)
    row = crowd(path.with_suffix(suffix)).call(engine(path), camera)
    assert "output 'y' is not known to have the rows" in row["unbatched_reason"]
    assert "NonMaxSuppression" in row["unbatched_reason"] and not batches(row)


def test_rows_that_are_found_again_after_a_search_still_batch(crowd, saved):
    nodes = [
        node("Less", "xz", "m"),
        node("NonZero", "m", "i"),
        node("Transpose", "i", "t"),
        node("GatherND", "xt", "g"),
        node("Neg", "g", "a"),
        node("ScatterND", "xta", "y"),
    ]
    path = saved(on_rows(*nodes, z=np.float32(0)))
    crowd(path).call_until_batched(engine(path))


def test_litert_output_that_the_data_sizes(crowd, folder):
    need_module("ai_edge_litert")
    found = {"shape": [1, 2], "shapeSignature": [-1, 2], "dtype": "int64"}
    tensors = [{"shape": [1, 4], "shapeSignature": [-1, 4]}, found]
    (path := folder / "where.tflite").write_bytes(
        tflite_models.chain(tensors, [("WHERE", [0], [1])], [0], [1])
    )
    row = crowd(path).call(lambda x: {"t1": np.argwhere(x)}, lambda *_: np.eye(1, 4, dtype="f"))
    assert "WHERE" in row["unbatched_reason"] and not batches(row)


@pytest.mark.slow
def test_custom_operator_needs_the_models_word_for_its_rows(load, saved, driver):
    library = need_module("onnxruntime_extensions").get_library_path()
    for extent in "n", "other":
        model = models.unary("StringUpper", ["n"], object, [extent], domain="ai.onnx.contrib")
        model.opset_import.add(domain="ai.onnx.contrib", version=1)
        load(path := saved(model), max_batch=4, options={"register_custom_ops_library": library})
        assert bool(driver.model(path.stem)["unbatched_reason"]) == (extent != "n")


def convolved():
    nodes = node("Reshape", "xs", "a"), node("Conv", "ak", "b", pads=[1, 0, 1, 0])
    constants = {"s": [1, 1, -1, 4], "t": [-1, 4], "k": np.ones((1, 1, 3, 1), np.float32)}
    return on_rows(*nodes, node("Reshape", "bt", "y"), **constants)


def numbered():
    positions = node("Squeeze", "c", "e"), node("Range", "zeo", "r"), node("Unsqueeze", "ra", "i")
    constants = {"z": np.float32(0), "o": np.float32(1), "a": [1]}
    return on_rows(*COUNT, *positions, node("Add", "xi", "y"), **constants)


MIXERS = {
    "divided by the rows": on_rows(*COUNT, node("Div", "xc", "y")),
    "convolved": convolved(),
    "numbered": numbered(),
    "summed by Einsum": on_rows(node("Einsum", "xx", "y", equation="ij,kj->ij")),
    "a little": on_rows(SHIFT, node("Mul", "sk", "m"), node("Add", "xm", "y"), k=np.float32(0.003)),
    "scrambled": on_rows(node("Transpose", "x", "t"), node("Reshape", "tr", "y"), r=[-1, 4]),
}


@pytest.mark.parametrize("name", MIXERS)
def test_rows_that_mix_unseen(crowd, saved, name):
    path = saved(MIXERS[name])
    assert crowd(path).call_until_stopped(engine(path))


def test_rows_that_mix_on_opencl(crowd, saved):
    need_opencl()
    path = saved(MIXERS["divided by the rows"])
    assert "trial" in crowd(path, device="opencl").call_until_stopped(engine(path))


@pytest.mark.parametrize("alike", [0, 1])
def test_callers_that_are_alike_do_not_pass_the_trial(crowd, saved, alike):
    zeros = COUNT[0], node("ConstantOfShape", "n", "z"), node("Cast", "z", "i", to=7)
    path = saved(on_rows(*zeros, node("Gather", "xi", "y")))  # Each gets the first row.
    clients = crowd(path)
    clients.call_until_stopped(engine(path), lambda *_: np.full((1, 4), alike, np.float32))
    clients.call(engine(path))


def test_an_output_that_nobody_has_asked_for_is_tried_too(crowd, saved):
    path = saved(on_rows(UNCHANGED, *COUNT, node("Div", "xc", "y"), outputs="uy"))
    assert "'y'" in crowd(path).call_until_stopped(engine(path), outputs="u")


def test_a_larger_batch_than_any_before_is_tried(crowd, saved):
    limit = node("Greater", "cl", "g"), node("Where", "gzx", "y")
    path = saved(on_rows(*COUNT, *limit, l=np.float32(12), z=np.float32(0)))
    clients = crowd(path, max_batch=32)
    clients.call_until_batched(engine(path), clients=3)
    clients.call_until_stopped(engine(path), lambda *seed: varied(*seed).repeat(7, 0))


def test_a_model_that_passes_batches_until_new_weights_mix_its_rows(crowd, saved, driver):
    def gated(gate):
        return on_rows(SHIFT, node("Mul", "sk", "m"), node("Add", "xm", "y"), k=np.float32([gate]))

    path, address = saved(gated(0)), driver.address
    nnburst.publish(path.stem, path, max_batch=8, threads=os.cpu_count(), address=address)
    clients = crowd(path.stem, name=path.stem)
    clients.call_until_batched(engine(path))
    nnburst.update(path.stem, {"k": np.float32([-0.0])}, address=address)
    clients.call_until_batched(engine(path))
    nnburst.update(path.stem, {"k": np.float32([1])}, address=address)
    clients.call_until_stopped(engine(path))  # A lone row has no neighbour.
    nnburst.unpublish(path.stem, address=address)


@pytest.mark.parametrize("mixes", [False, True])
def test_a_trial_advances_each_stream_once(crowd, saved, mixes):
    nodes = [SHIFT if mixes else node("Pad", "xq", "s"), node("Sum", "txs", "v")]
    ends = ([value(name, ROWS) for name in side] for side in ("xt", "yv"))
    path = saved(models.build([*nodes, node("Identity", "t", "y")], *ends, **PADS))
    clients = crowd(path, state={"v": "t"})

    def stream(number):
        clients.loaded[number].reset()
        for step in range(40):
            found = clients.loaded[number].run(np.full((1, 4), number, np.float32))["y"]
            assert found.tolist() == [[step * number * (1 if mixes else 2)] * 4]

    def is_settled():
        with ThreadPoolExecutor(CLIENTS) as threads:
            list(threads.map(stream, range(CLIENTS)))
        row = clients.driver.model(path.stem)
        return row["unbatched_reason"] if mixes else batches(row) > 40

    eventually(is_settled)


@pytest.mark.parametrize("lengths", [[8] * CLIENTS, range(1, 1 + CLIENTS)])
def test_padding_that_changes_the_answers_ends_the_batches(crowd, saved, lengths):
    ends = [value("x", ["n", "length"])], [value("y", ["n", 1])]
    path = saved(models.build([node("ReduceMean", "xa", "y")], *ends, a=[1]))
    clients = crowd(path, pad={"x": 0})
    clients.call_until_stopped(engine(path), lambda n, _: np.ones((1, lengths[n]), np.float32))


def test_strings_pass_the_trial(crowd, saved):
    ends = [value("x", ["n"], object)], [value("y", ["n"], object)]
    path = saved(models.build([node("StringConcat", "xx", "y")], *ends))
    clients = crowd(path)

    def client(number):
        for step in range(30):
            assert clients.loaded[number].run([text := f"{number} {step}"])["y"] == [2 * text]

    def has_passed():
        with ThreadPoolExecutor(CLIENTS) as threads:
            list(threads.map(client, range(CLIENTS)))
        return batches(clients.driver.model(path.stem)) > 40

    eventually(has_passed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pytorch(crowd, folder, device):
    torch = need_module("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")

    def served(name, forward, **keywords):
        module = type("Network", (torch.nn.Module,), {"forward": forward})()
        module.layer = torch.nn.TransformerEncoderLayer(64, 2, batch_first=True)
        shapes, example = [{0: torch.export.Dim.DYNAMIC}], torch.ones(5, 4)
        program = torch.export.export(module.eval(), (example,), dynamic_shapes=shapes)
        torch.export.save(program, content := io.BytesIO())
        (path := folder / f"{name}_{device}.pt2").write_bytes(content.getvalue())

        def expected(x):
            return {"output": module(torch.from_numpy(x)).detach().numpy()}

        return crowd(path, device=device, **keywords), expected

    clients, expected = served("chosen", lambda self, x: x[x[:, 0] > 0])
    assert not batches(clients.call(expected))
    clients, expected = served("numbered", lambda self, x: x + torch.arange(x.shape[0])[:, None])
    clients.call_until_stopped(expected)
    # A lone call's five rows are not rounded up to six.
    clients, expected = served("counted", lambda self, x: x * torch.full((), x.shape[0]))
    clients.call(expected, lambda *seed: varied(*seed).repeat(5, 0), clients=1)
    clients.call_until_stopped(expected)
    clients.call(expected, lambda *seed: varied(*seed).repeat(5, 0), clients=1)
    for dtype, atol in ("float32", 1e-2), ("bfloat16", 0.2):
        keywords = {"options": {"dtype": dtype}} if dtype != "float32" else {}
        clients, expected = served(
            dtype,
            lambda self, x: self.layer(x[..., None].cos() * torch.linspace(-1, 1, 64)),
            **keywords,
        )
        clients.call_until_batched(expected, atol=atol)
