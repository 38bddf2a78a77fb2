"""FOLDER PROMPT: continues a text, while the decoder's cache stays in the driver.

optimum-cli export onnx --model distilbert/distilgpt2 --task text-generation-with-past FOLDER
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import nnburst

folder, prompt = sys.argv[1:]
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
tokens, seen = tokenizer.encode(prompt).ids, 0
with nnburst.load(f"{folder}/model.onnx", state={"present.*": "past_key_values.*"}) as decoder:
    for _ in range(20):
        inputs = {
            "input_ids": [tokens[seen:]],
            "position_ids": [np.arange(seen, len(tokens))],
            "attention_mask": np.ones((1, len(tokens)), np.int64),
        }
        seen = len(tokens)
        tokens.append(decoder.run(inputs)["logits"][0, -1].argmax())
print(tokenizer.decode(tokens))
