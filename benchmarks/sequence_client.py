"""WAY PATH [LONGEST]: silero with state, or with LONGEST a client of MiniLM with texts up to that.

WAY is "private" or a driver's address. It calls until each time on stdin, and prints the count.
"""

import itertools
import random
import sys

import numpy as np

import nnburst
from tests.support import real_models
from tests.support.onnx_models import in_process

from .rounds import serve_rounds

STEPS = 500
"""The state is reset after this many, so that its answers are known beforehand."""


def silero(way, path):
    session, feeds = in_process(path), real_models.silero_feeds()
    first_state, rate = feeds["state"], feeds["sr"]
    frames = np.random.default_rng().normal(0, 0.1, (STEPS, 1, 576)).astype(np.float32)

    def private(step):
        feeds["input"] = frames[step]
        if not step:
            feeds["state"] = first_state
        answer, feeds["state"] = session.run(None, feeds)
        return answer

    def shared(step):
        if not step:
            return model.run({"input": frames[0], "sr": rate, "state": first_state})["output"]
        return model.run({"input": frames[step], "sr": rate})["output"]

    if way != "private":
        model = nnburst.load(path, address=way, state={"stateN": "state"}, max_batch=16)
    return private if way == "private" else shared, list(map(private, range(STEPS))).__getitem__


def minilm(way, path, longest):
    texts = [real_models.minilm_feeds(random.randint(5, int(longest))) for _ in range(STEPS)]
    session = in_process(path)

    def private(step):
        return session.run(None, texts[step])[0]

    if way == "private":
        return private, private
    model = nnburst.load(path, address=way, pad=dict.fromkeys(texts[0], 0), max_batch=16)
    return lambda step: model.run(texts[step])["last_hidden_state"], private


call, expected = (minilm if sys.argv[3:] else silero)(*sys.argv[1:])
steps = itertools.cycle(range(STEPS))
serve_rounds(
    lambda: (step := next(steps), call(step)),
    lambda last: np.allclose(last[1], expected(last[0]), atol=1e-3),
)
