"""FOLDER: writes prompts there, with what the tiny language model answers in this process."""

import json
import random
import sys
from pathlib import Path

import torch

from tests.support import language_models

_LEAST_LEAD = 1e-3


def is_clear(model, prompt, answer):
    """A batch rounds differently, which could change a choice that is nearly a tie."""
    logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
    best, second = logits.topk(2).values.T
    return (best - second).min() > _LEAST_LEAD


def answers():
    (model, tokenizer), chance = language_models.tiny(), random.Random(0)
    for number in range(40):
        text = " ".join(chance.choices(language_models.WORDS, k=chance.randrange(1, 30)))
        ids, count = tokenizer(text)["input_ids"], chance.randrange(1, 12)
        if is_clear(model, ids, answer := language_models.own_ids(model, ids, count)):
            if number % 2:
                yield ids, count, answer
            else:
                yield text, count, language_models.own_text(model, tokenizer, text, count)


if __name__ == "__main__":
    torch.set_num_threads(1)
    (part := Path(sys.argv[1], "answers.part")).write_text(json.dumps(list(answers())))
    part.rename(part.with_suffix(".json"))
