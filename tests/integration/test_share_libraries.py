"""Objects of real libraries answer as their own copies do."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.needs import need_module

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_a_transformers_pipeline(share):
    transformers, torch = need_module("transformers"), need_module("torch")

    def build():
        return transformers.pipeline("text-generation", "distilbert/distilgpt2", device="cpu")

    def run(pipe):
        tokenizer, model = pipe.tokenizer, pipe.model
        tokenizer.truncation_side, tokenizer.pad_token = "left", tokenizer.eos_token
        tokens = pipe.tokenizer("one two three four", truncation=True, max_length=2)
        model.generation_config.max_new_tokens, model.config.use_cache = 3, False
        assert model.eval() is model and model.train(False).training is False
        inputs = tokenizer(["A cat", "A dog runs"], padding=True, return_tensors="pt")
        with torch.no_grad():
            output = model(**inputs)
        generated = model.generate(**tokenizer("A cat", return_tensors="pt"), do_sample=False)
        config = copy.deepcopy(model.config)
        texts = pipe("Hello", do_sample=False, max_new_tokens=3), tokenizer.decode(generated[0])
        kinds = type(tokens), type(output), type(config)
        return (tokens.input_ids, kinds, config.use_cache, generated.shape, texts), output.logits

    (ours, logits), (theirs, expected) = run(share(build)), run(build())
    assert ours == theirs
    torch.testing.assert_close(logits, expected)


def test_a_forest_with_two_labels(share):
    ensemble, pipelines = need_module("sklearn.ensemble"), need_module("sklearn.pipeline")
    scaler = need_module("sklearn.preprocessing").StandardScaler()
    x = np.random.default_rng(0).normal(size=(120, 4))
    own = pipelines.make_pipeline(scaler, ensemble.RandomForestClassifier(5, random_state=0))
    shared = share(lambda: own, batched=["predict", "predict_proba"])
    for side in shared, own:
        side[0].with_mean = False
        side.named_steps["randomforestclassifier"].set_params(max_depth=2)
        assert side.fit(x, x[:, :2] > 0) is side

    def check(row):
        for method in "predict", "predict_proba":
            np.testing.assert_equal(getattr(shared, method)([row]), getattr(own, method)([row]))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(check, x))
    assert shared[-1].estimators_[0].tree_.max_depth == 2
    assert repr(copy.deepcopy(shared)) == repr(own)


def test_a_spacy_pipeline(share):
    spacy = need_module("spacy")

    def build():
        nlp = spacy.blank("en")
        nlp.add_pipe("sentencizer")
        nlp.add_pipe("entity_ruler").add_patterns([{"label": "CITY", "pattern": "Oslo"}])
        return nlp

    def run(nlp):
        def entities(doc):
            return type(doc), [(entity.text, entity.label_) for entity in doc.ents]

        text = "From Oslo to Bergen. And back."
        with nlp.select_pipes(disable=["entity_ruler"]):
            seen = [nlp.pipe_names, entities(nlp(text))]
        nlp.get_pipe("entity_ruler").add_patterns([{"label": "CITY", "pattern": "Bergen"}])
        nlp.max_length = 99
        with pytest.raises(ValueError, match="exceeds maximum"):
            nlp("a " * 99)
        seen += [nlp.pipe_names, *map(entities, nlp.pipe([text, "Bergen"]))]
        return seen, [sentence.text for sentence in nlp(text).sents], "Oslo" in nlp.vocab.strings

    assert run(share(build)) == run(build())


def test_what_real_libraries_read_makes_no_copy_for_each_worker(share, monkeypatch):
    need_module("transformers")

    def build():
        import transformers

        return transformers.pipeline("text-generation", "distilbert/distilgpt2", device="cpu")

    first = share(build, name="generator")
    first.mark = "the first"
    monkeypatch.setenv("WORKER_ID", "2")
    build()  # Libraries set variables as they are imported.
    assert share(build, name="generator").mark == "the first"


def test_a_retrained_model(share, folder):
    joblib, dummy = need_module("joblib"), need_module("sklearn.dummy")
    proxies = []
    for target in 1.0, 2.0:
        joblib.dump(dummy.DummyRegressor().fit([[0]], [target]), folder / "model.joblib")
        proxies.append(share("joblib:load", args=[folder / "model.joblib"]))
    assert [proxy.predict([[0]])[0] for proxy in proxies] == [1, 2]
