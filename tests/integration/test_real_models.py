import os
import subprocess
import sys
import wave
from functools import partial

import numpy as np
import pytest

import nnburst
from tests.support import real_models
from tests.support.drivers import ROOT
from tests.support.needs import IN_CI, need, need_module
from tests.support.onnx_models import in_process


def speech_probabilities(run, name):
    with wave.open(str(real_models.MODELS / "reference" / name)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)
    samples = np.concatenate([np.zeros(64, np.float32), samples])
    feeds, probabilities = real_models.silero_feeds(), []
    for start in range(0, len(samples) - 576, 512):
        feeds["input"] = samples[None, start : start + 576]
        probability, feeds["state"] = run(feeds)
        probabilities.append(probability.item())
    return probabilities


@pytest.mark.parametrize(
    ("name", "peak"), [("yes_1000ms.wav", 0.999), ("silence_1000ms.wav", 0.035)]
)
def test_silero_tells_speech_from_silence(load, name, peak):
    need(real_models.SILERO.exists(), real_models.SILERO)
    model, session = load(real_models.SILERO, threads=1), in_process(real_models.SILERO)
    ours = speech_probabilities(lambda feeds: model.run(feeds).values(), name)
    assert ours == speech_probabilities(lambda feeds: session.run(None, feeds), name)
    assert max(ours) == pytest.approx(peak, abs=0.005)


@pytest.mark.timeout(900)
def test_minilm_gives_the_same_embeddings(load):
    path = real_models.minilm(download=IN_CI)
    need(path, "MiniLM, which `make bench` downloads")
    model, session = load(path, threads=1), in_process(path)
    for feeds in map(real_models.minilm_feeds, (32, 5, 128)):
        [expected] = session.run(None, feeds)
        np.testing.assert_array_equal(model.run(feeds)["last_hidden_state"], expected)


def test_silero_streams_batch_and_agree_with_private_copies(together):
    need(real_models.SILERO.exists(), real_models.SILERO)
    session, names = in_process(real_models.SILERO), ["yes_1000ms.wav", "silence_1000ms.wav"]
    expected = [speech_probabilities(partial(session.run, None), name) for name in names]

    def client(model, number):
        def run(feeds):
            return model.run({"input": feeds["input"], "sr": feeds["sr"]})["output"], None

        model.reset()
        found = speech_probabilities(run, names[number % 2])
        np.testing.assert_allclose(found, expected[number % 2], atol=1e-4)

    assert together(real_models.SILERO, client, state={"stateN": "state"})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_minilm_gives_the_same_embeddings_in_padded_batches(together):
    path = real_models.minilm(download=IN_CI)
    need(path, "MiniLM, which `make bench` downloads")
    session = in_process(path)

    def client(model, number):
        for feeds in map(real_models.minilm_feeds, range(5 + number, 40, 7)):
            [expected], found = session.run(None, feeds), model.run(feeds)["last_hidden_state"]
            np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)

    assert together(path, client, pad=dict.fromkeys(real_models.minilm_feeds(), 0))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_distilgpt2_gives_the_same_tokens_with_its_past_in_the_driver(driver, folder, together):
    need_module("optimum")
    path = real_models.export_distilgpt2(folder)
    expected = real_models.generate(real_models.decoder_step(in_process(path)), 12)

    def client(model, number=0):
        model.reset()
        assert real_models.generate(lambda feeds: model.run(feeds)["logits"], 12) == expected

    with nnburst.load(path, address=driver.address, state=real_models.DECODER_STATE) as model:
        client(model)
    assert together(path, client, state=real_models.DECODER_STATE)
    example = [sys.executable, ROOT / "examples/token_generation.py", folder, "The dog is"]
    environment = os.environ | {"NNBURST_ADDRESS": driver.address}
    assert subprocess.check_output(example, env=environment).startswith(b"The dog is a ")
