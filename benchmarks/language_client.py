"""WORK FOLDER WAY [ADDRESS]: a client of a language model, with 32 tokens in and 48 out.

WAY is "generate" or "stream" through the driver at ADDRESS, "private" for a copy of its own,
"engine" for the batching engine in this process, or "check" to judge the others' last answers.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from .rounds import serve_rounds

PROMPT_TOKENS, NEW_TOKENS = 32, 48
CLIENTS = {"smol": 8, "qwen": 15}
QWEN = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def build(work):
    """SmolLM2-135M, or Qwen2.5-0.5B's dimensions with random weights. Neither ends early."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen2Config
    from transformers.utils import logging

    logging.disable_progress_bar()
    if work == "smol":
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    else:
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(Qwen2Config(**QWEN), dtype=torch.bfloat16)
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    return model.eval(), None


def shared(work, address):
    import nnburst

    return nnburst.language_model("benchmarks.language_client:build", args=[work], address=address)


def new_prompt():
    return np.random.default_rng().integers(1000, 30000, PROMPT_TOKENS).tolist()


def private_copy(work):
    os.environ["OMP_NUM_THREADS"] = "1"  # There are more copies than cores.
    import torch

    model, _ = build(work)

    def generate(prompt, **settings):
        ids = torch.tensor([prompt], device=model.device)
        made = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **settings)
        return made[0, len(prompt) :].tolist()

    return generate


def serve_engine_rounds(work, keep):
    """Keeps as many requests in the engine as there would be clients, with nothing in between."""
    from nnburst._language.manager import default_cache_tokens, new_manager

    model, _ = build(work)
    manager = new_manager(model, default_cache_tokens(model), model.device.type == "cuda")
    manager.batch_processor.scheduler.has_work.set()
    manager.start()

    def add():
        manager.add_request(new_prompt(), max_new_tokens=NEW_TOKENS)

    for line in sys.stdin:
        count, done = CLIENTS[work], 0
        for _ in range(count):
            add()
        while done < count:
            result, done = manager.get_result(timeout=60), done + 1
            if time.monotonic() < float(line):
                add()
                count += 1
        assert keep((result.prompt_ids, result.generated_tokens))
        print(count, flush=True)
    manager.stop()


def check(work, folder):
    """Each token must be the model's best, up to rounding, which in bfloat16 decides many ties."""
    import torch

    model, _ = build(work)
    answers = [json.loads(path.read_text()) for path in Path(folder).glob("answer-*")]
    assert len(answers) >= 2 * CLIENTS[work]
    for prompt, tokens in answers:
        ids = torch.tensor([prompt + tokens], device=model.device)
        with torch.no_grad():
            scores = model(ids).logits[0, len(prompt) - 1 : -1].float()
        chosen = scores.gather(1, ids[0, len(prompt) :, None])[:, 0]
        best = scores.amax(1)
        shortfall = ((best - chosen) / (best - scores.mean(1))).max()
        assert shortfall <= (1e-4 if work == "smol" else 0.05), shortfall


def main(work, folder, way, address=None):
    def keep(answer):
        Path(folder, f"answer-{os.getpid()}").write_text(json.dumps(answer))
        return len(answer[1]) == NEW_TOKENS

    if way == "check":
        check(work, folder)
    elif way == "engine":
        serve_engine_rounds(work, keep)
    else:
        method = private_copy(work) if way == "private" else getattr(shared(work, address), way)
        serve_rounds(lambda: (p := new_prompt(), list(method(p, max_new_tokens=NEW_TOKENS))), keep)


if __name__ == "__main__":
    main(*sys.argv[1:])
