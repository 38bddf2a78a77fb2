"""Unchanged libraries and their models give the answers that they give in-process."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import cli, client
from tests.support.needs import need, need_module
from tests.support.real_models import minilm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# For each library: its import, and the code that sets `result`.
USES = {
    "optimum": (
        "from optimum.onnxruntime import ORTModelForFeatureExtraction as Extractor",
        """
from transformers import AutoTokenizer
tokens = AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
result = []
for binds in False, True:
    where = {"subfolder": "onnx", "file_name": "model.onnx"}
    model = Extractor.from_pretrained(MINILM, use_io_binding=binds, **where)
    result.append(model(**tokens).last_hidden_state.tolist())
""",
    ),
    "fastembed": (
        "from fastembed import TextEmbedding",
        """
from fastembed.common.model_description import ModelSource, PoolingType
TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)
model = TextEmbedding(MINILM, cache_dir=sys.argv[3])
result = [vector.tolist() for vector in model.embed(TEXTS)]
""",
    ),
    "rapidocr": (
        "from rapidocr import RapidOCR",
        """
import cv2
image = np.full((96, 480, 3), 255, np.uint8)
cv2.putText(image, "Hello 2468", (10, 64), cv2.FONT_HERSHEY_SIMPLEX, 2, (0, 0, 0), 3)
found = (model := RapidOCR())(image)
result = [found.txts, found.scores, found.boxes.tolist()]
assert "2468" in "".join(found.txts)
""",
    ),
    "magika": (
        "from magika import Magika",
        """
model = Magika()
found = [model.identify_bytes(open(path, "rb").read()) for path in ("README.md", "setup.py")]
result = [(one.output.label, one.score) for one in found]
""",
    ),
}
SCRIPT = """
import json
from nnburst.cli.control import read_status
MINILM, TEXTS = "Xenova/all-MiniLM-L6-v2", ["a text", "another, which is somewhat longer"]
patch = lambda when: when == sys.argv[2] and nnburst.patch_onnxruntime(address=sys.argv[1])
patch("before")
{0}
patch("after")
{1}
rows = read_status(sys.argv[1].removeprefix("unix:"))["models"]
print(json.dumps([result, sum(row["executions"] for row in rows)]))
"""


@pytest.mark.parametrize("library", USES)
def test_library_with_the_patch(library, start_driver, folder):
    need(find_spec(library) and (library in ("magika", "rapidocr") or minilm()), library)
    driver, found = start_driver(), {}
    for when in "never", "before", "after":
        with client(SCRIPT.format(*USES[library]), driver.address, when, folder) as child:
            output, complaints = child.communicate()
        assert child.returncode == 0, complaints
        found[when], executions = json.loads(output.splitlines()[-1])
        assert bool(executions) == (when != "never")
    assert found["before"] == found["after"] == found["never"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("labels", [[3, 5, 8], ["red", "grün", "blue"]])
def test_classifier_that_ends_in_zipmap(load, driver, folder, labels):
    convert = need_module("skl2onnx").to_onnx
    x = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    classifier = need_module("sklearn.linear_model").LogisticRegression().fit(x, labels * 10)
    path = models.save(convert(classifier, x[:1]), folder / "classifier.onnx")
    model, session = load(path), models.in_process(path)
    for rows in x, x[:1], np.tile(x, (99, 1)):
        np.testing.assert_equal(list(model.run(rows).values()), session.run(None, {"X": rows}))
    printed = cli("run", path, "-", "--address", driver.address, input="[[1, 2, 3, 4]]").stdout
    assert set(json.loads(printed)["output_probability"][0]) == set(map(str, labels))


@pytest.mark.filterwarnings("ignore")
def test_library_of_custom_operators(load, driver, saved):
    library = need_module("onnxruntime_extensions").get_library_path()
    model = models.unary("StringUpper", ["n"], object, domain="ai.onnx.contrib")
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    path, feeds = saved(model), {"x": np.array(["abc", "Def"], object)}
    with pytest.raises(nnburst.InvalidArgumentError, match="StringUpper"):
        load(path)
    (options := ort.SessionOptions()).register_custom_ops_library(library)
    [expected] = ort.InferenceSession(path, options).run(None, feeds)
    loaded = load(path, options={"register_custom_ops_library": library})
    session = nnburst.InferenceSession(path, options, address=driver.address)
    np.testing.assert_equal([loaded.run(feeds)["y"], *session.run(None, feeds)], [expected] * 2)
    assert expected.tolist() == ["ABC", "DEF"]


def test_spectrogram_that_must_be_resized_first(load):
    path = files(need_module("pyopen_wakeword")) / "models/melspectrogram.tflite"
    model, engine = load(path, threads=1), need_module("ai_edge_litert.interpreter")
    for samples in 1760, 3, 1280, 1760:
        x = np.random.default_rng(samples).normal(0, 999, (1, samples)).astype(np.float32)
        if samples == 3:
            with pytest.raises(nnburst.InvalidArgumentError, match=r"\(1, 3\)"):
                model.run(x)
        else:
            private = engine.Interpreter(str(path), num_threads=1).get_signature_runner()
            np.testing.assert_equal(model.run(x), private(input=x))


def test_real_transformer_batches_unless_it_is_quantised_dynamically(driver):
    download = need_module("huggingface_hub").hf_hub_download
    for name, reason in ("model", ""), ("model_quantized", "DynamicQuantizeLinear"):
        path = download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
        with nnburst.load(path, address=driver.address, max_batch=8):
            found = driver.model(name)["unbatched_reason"]
        assert reason in found and bool(found) == bool(reason)


@pytest.mark.filterwarnings("ignore")
def test_sentence_transformer_is_shared_by_a_client_without_torch(driver):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["a text", "another, somewhat longer"]
    script = """
        import json
        from concurrent.futures import ThreadPoolExecutor
        factory, (address, name, *texts) = "sentence_transformers:SentenceTransformer", sys.argv[1:]
        encoder = nnburst.share(factory, args=[name], batched=["encode"], address=address)
        vectors = [*ThreadPoolExecutor(6).map(lambda text: encoder.encode([text])[0], texts * 30)]
        vectors += [encoder.encode(texts[0]), encoder.encode(texts, convert_to_numpy=True)[1]]
        facts = encoder.max_seq_length, "torch" in sys.modules
        print(json.dumps([np.array(vectors).tolist(), *facts]))
    """
    private = need_module("sentence_transformers").SentenceTransformer(name)
    with client(script, driver.address, name, *texts) as child:
        output, complaints = child.communicate()
    assert child.returncode == 0, complaints
    vectors, length, has_torch = json.loads(output)
    np.testing.assert_allclose(vectors, np.tile(private.encode(texts), (31, 1)), atol=1e-5)
    assert (length, has_torch) == (private.max_seq_length, False)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torch_module_is_shared(share, device):
    torch = need_module("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).eval().to(device)
    net, again = (share(lambda: module, batched=["__call__"]) for _ in range(2))

    def check(step):
        x = torch.full((1 + step % 3, 4), step / 99, device=device)
        torch.testing.assert_close(net(x), module(x).detach().cpu())

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(check, range(120)))
    assert net.train(False).training is False and len(again) == 2
    torch.testing.assert_close(
        net.state_dict(), {k: v.cpu() for k, v in module.state_dict().items()}
    )
    tool, whole = share(), torch.arange(12.0).view(3, 4)
    odd = [whole.T, whole[1:, ::2], whole.bfloat16(), whole[0, 0], whole[:0], (whole * 1j).conj()]
    odd += [whole > 3, whole.to_sparse(), torch.nn.Parameter(whole), whole.to(device)]
    torch.testing.assert_close(tool.echo({"a": odd}), {"a": [tensor.cpu() for tensor in odd]})
    lent = torch.from_numpy(nnburst.empty(8)).zero_()
    tool.apply(lambda _, tensor: tensor.add_(1), lent[2:4])
    assert lent.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    tool.apply(lambda _: torch.set_grad_enabled(False) and None)
    assert not tool.apply(lambda _: torch.is_grad_enabled())


def test_scikit_learn_pipeline_is_shared(share):
    words = need_module("sklearn.feature_extraction.text").TfidfVectorizer()
    classifier = need_module("sklearn.linear_model").LogisticRegression()
    pipeline = need_module("sklearn.pipeline").make_pipeline(words, classifier)
    shared, texts = share(lambda: pipeline, stateful=True), ["red apple", "green pear", "red rose"]
    with pytest.raises(need_module("sklearn.exceptions").NotFittedError):
        shared.predict(texts)
    for side in shared, pipeline:
        side.fit(texts, ["fruit", "fruit", "flower"])
    np.testing.assert_array_equal(shared.predict_proba(texts), pipeline.predict_proba(texts))
    assert shared.classes_.tolist() == ["flower", "fruit"]
    assert (shared[0].transform(texts) != words.transform(texts)).nnz == 0  # A sparse matrix.


def test_wrapper_around_an_engine_is_shared(share):
    private, shared = need_module("magika").Magika(), share("magika:Magika")
    for path in map(Path, ("README.md", "setup.py")):
        ours, theirs = shared.identify_path(path), private.identify_path(path)
        assert (type(ours), ours.output, ours.score) == (type(theirs), theirs.output, theirs.score)
