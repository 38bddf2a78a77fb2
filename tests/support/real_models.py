"""Third-party models, which are not part of the repository."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

MODELS = Path(os.environ.get("NNBURST_TEST_MODELS", Path(__file__).parents[3] / "shared/models"))
SILERO = MODELS / "silero_vad_16k_op15.onnx"
KWS = MODELS / "kws_ref_model.tflite"


def kws_feeds():
    return {"input_1": np.random.default_rng(0).integers(-99, 99, (1, 49, 10, 1), np.int8)}


def silero_feeds():
    return {
        "input": np.random.default_rng(0).normal(0, 0.1, (1, 576)).astype(np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000),
    }


def minilm(download=True):
    """The model's path, or None if it is not cached and may not be downloaded."""
    if (local := MODELS / "minilm.onnx").exists():
        return str(local)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    cached = try_to_load_from_cache(*name)
    return cached if cached or not download else hf_hub_download(*name)


def minilm_feeds(tokens=32):
    ids = np.random.default_rng(tokens).integers(1000, 30000, (1, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def export_distilgpt2(folder):
    """Exports it with its past, as optimum does, and returns the model's path."""
    arguments = "--model", "distilbert/distilgpt2", "--task", "text-generation-with-past"
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "onnx", *arguments]
    subprocess.run([*command, folder], check=True, capture_output=True)
    return Path(folder, "model.onnx")


DECODER_STATE = {"present.*": "past_key_values.*"}


def generate(step, count, prompt=(464, 3290, 318)):
    """Greedy decoding. `step` takes the inputs other than the past, and returns the logits."""
    tokens, seen = list(prompt), 0
    for _ in range(count):
        feeds = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, seen := len(tokens))[None],
        }
        tokens.append(int(step(feeds)[0, -1].argmax()))
    return tokens


def decoder_step(session):
    """A `step` for `generate` that carries the past itself."""
    names = [spec.name.replace("present", "past_key_values") for spec in session.get_outputs()[1:]]
    past = dict.fromkeys(names, np.zeros((1, 12, 0, 64), np.float32))

    def step(feeds):
        logits, *present = session.run(None, feeds | past)
        past.update(zip(names, present, strict=True))
        return logits

    return step
