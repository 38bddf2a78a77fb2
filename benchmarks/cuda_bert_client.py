"""FOLDER WAY [DTYPE]: sends BERT texts until each time on stdin, and prints the count.

WAY is "eager" for a private copy, or a driver's address.
"""

import random
import sys

import numpy as np

import nnburst

from .cuda_bert import LENGTHS, eager, text
from .rounds import serve_rounds

folder, way, *dtype = sys.argv[1:]
texts, expected = {length: text(length) for length in LENGTHS}, np.load(f"{folder}/expected.npz")
if way == "eager":
    import torch

    torch.set_num_threads(1)
    call = eager(torch.load(f"{folder}/bert.pt", weights_only=False).cuda())
else:
    keywords = {"max_batch": 16, "pad": dict.fromkeys(text(1), 0), "options": {"dtype": dtype[0]}}
    model = nnburst.load(f"{folder}/bert.pt2", address=way, device="cuda", **keywords)

    def call(feeds):
        return model.run(feeds)["last_hidden_state"]


tolerance = 0.05 if dtype == ["float16"] else 1e-3
serve_rounds(
    lambda: call(texts[random.choice(LENGTHS)]),
    lambda y: np.allclose(y, expected[str(y.shape[1])], atol=tolerance),
)
