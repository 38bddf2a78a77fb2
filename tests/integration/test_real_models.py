import wave

import numpy as np
import pytest

from tests.support import real_models
from tests.support.needs import IN_CI, need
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
