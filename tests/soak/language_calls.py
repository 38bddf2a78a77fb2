"""Generation by a language model, which must say what `greedy_answers` found in-process."""

import json
import time
from itertools import islice

import nnburst

from .workload import Workload, on_threads

LANGUAGE = "language"


class Generation(Workload):
    pause = 1.5

    def connect(self):
        model = nnburst.language_model(
            "tests.support.language_models:tiny",
            name=LANGUAGE,
            address=self.address,
            device="cpu",
            threads=1,
            cache_tokens=2048,
        )
        while not (path := self.folder / "answers.json").exists():
            time.sleep(0.1)
        self.answers = json.loads(path.read_text())
        return model

    def call(self, model):
        on_threads(3, self.generate, model)

    def generate(self, model):
        for _ in range(2):
            prompt, count, expected = self.chance.choice(self.answers)
            way = self.chance.randrange(3)
            if way == 0:
                self.tally.check(model.generate(prompt, max_new_tokens=count), expected)
                continue
            stream = model.stream(prompt, max_new_tokens=count)
            if isinstance(prompt, str):
                self.tally.check("".join(stream), expected)
            else:  # A stream that is dropped leaves the running batch.
                wanted = 2 if way == 1 else count
                self.tally.check([*islice(stream, wanted)], expected[:wanted])
            del stream
