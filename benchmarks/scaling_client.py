"""ADDRESS: a client that has a private copy of a model and the driver's, and times either.

Each line on stdin is a command, and gets one line in reply. Both are JSON.
"""

import json
import sys
import time
from functools import partial

import numpy as np

import nnburst
from nnburst.cli.engines import in_process

from .io_binding import bound_in_process
from .rounds import BIN_EDGES


class Client:
    def load(self, path, feeds_path, max_batch=1, private_threads=1):
        feeds = dict(np.load(feeds_path))
        self.model = model = nnburst.load(path, address=sys.argv[1], max_batch=max_batch)
        self.bound = model.bind({name: array.shape for name, array in feeds.items()})
        for name, array in feeds.items():
            self.bound.inputs[name] = array
        private = in_process(path, "cpu", private_threads, feeds)
        self.expected = private()
        self.ways = {
            "private": private,
            "call.run()": self.bound.run,
            "model.run()": partial(model.run, feeds),
        }
        if path.endswith(".onnx"):
            self.ways["IO binding"] = bound_in_process(private.func.__self__, feeds)

    def close(self):
        self.model.close()
        self.ways.clear()

    def call(self, way, start, end):
        """Returns the number of calls, their seconds, and a histogram of their times."""
        run, clock = self.ways[way], time.monotonic
        for array in self.bound.outputs.values():
            array[...] = 0
        time.sleep(max(0, start - clock()))
        times = [now := clock()]
        while now < end or len(times) == 1:
            answer = run()
            times.append(now := clock())
        answer = answer or self.bound.outputs
        arrays = answer.values() if isinstance(answer, dict) else answer
        for ours, theirs in zip(arrays, self.expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
        histogram, _ = np.histogram(np.diff(times), BIN_EDGES)
        return len(times) - 1, now - times[0], histogram.tolist()


client = Client()
for line in sys.stdin:
    command, *arguments = json.loads(line)
    print(json.dumps(getattr(client, command)(*arguments)), flush=True)
