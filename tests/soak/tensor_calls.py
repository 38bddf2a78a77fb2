"""Calls on models of tensors."""

import struct

import numpy as np

import nnburst

from .publisher import MODEL, Progress
from .workload import LIMITS, Workload

_INT64 = struct.Struct("q").pack


class _OnTensors(Workload):
    @property
    def transport(self):
        return "grpc" if self.number % 8 == 7 else "channel"

    def load(self, model, **keywords):
        return nnburst.load(model, address=self.address, transport=self.transport, **keywords)


class Tensors(_OnTensors):
    seconds = 0.15

    def connect(self):
        return self.load(self.folder / "soak.onnx", threads=1)

    def call(self, model):
        size, timeout = self.chance.choice((1, 7, 64, 3000)), self.chance.choice(LIMITS)
        way = self.chance.choice(("bound", "copied", "shared"))
        with model.bind({"x": (size,)}) as call:
            x = call.inputs["x"] if way == "bound" else np.empty(size, np.int64)
            x = nnburst.empty(size, np.int64) if way == "shared" else x
            for _ in self.a_while(20 if self.transport == "grpc" else 500):
                x[...] = number = self.unique()
                count = self.chance.choice((2, 2, 2, 0, 900))
                with self:
                    if way == "bound":
                        call.inputs["n"][...] = count
                        call.run(timeout)
                        results = call.outputs
                    else:
                        results = model.run({"x": x, "n": np.array(count)}, timeout=timeout)
                    found = results["y"].tobytes(), results["copies"].tobytes()
                    self.tally.check(found, (_INT64(-number) * size, _INT64(number) * count))


class Steps(_OnTensors):
    """Every step that answers counts once, and no other does, until the state is lost."""

    def connect(self):
        return self.load(self.folder / "stream.onnx", state={"next_total": "total"}, max_batch=4)

    def call(self, stream):
        timeout = self.chance.choice((*LIMITS, 0.001)) if self.transport == "channel" else None
        total = 0
        stream.reset()
        for _ in self.a_while(20 if self.transport == "grpc" else 100):
            x = np.full((1, 3), self.chance.randrange(100), np.float32)  # The sum stays exact.
            with self:
                found = stream.run(x, timeout=timeout)["y"]
                total += x[0, 0]
                self.tally.check(found.tolist(), [[total] * 3])


class PublishedModel(_OnTensors):
    """Each answer is of one version, and of none before the latest change that has returned."""

    def connect(self):
        self.progress = Progress(self.folder, MODEL)
        return self.load(MODEL)

    def call(self, follower):
        x = np.zeros((self.chance.choice((1, 2)), 4), np.float32)
        is_bound = self.chance.random() < 0.5
        with follower.bind(x.shape) as call:
            call.inputs["x"] = x
            for _ in self.a_while(20 if self.transport == "grpc" else 100):
                at_least = self.progress.done
                y = (call.run() or call.outputs if is_bound else follower.run(x))["y"]
                self.tally.check({*y.ravel().tolist()}, {max(at_least, y.item(0))})
