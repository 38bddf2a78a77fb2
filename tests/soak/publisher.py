"""Keeps changing the names that the soak's clients follow."""

import mmap
import threading
from itertools import count

import nnburst
from tests.support.waiting import in_thread

from .objects import Versioned

MODEL, OBJECT = "changing", "versioned"


class Progress:
    """The numbers of a name's latest change that has begun, and of the latest that has returned."""

    def __init__(self, folder, name):
        with open(folder / f"{name}.progress", "a+b") as file:
            file.truncate(16)
            self.words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    begun = property(lambda self: self.words[0])
    done = property(lambda self: self.words[1])


class Publisher:
    """A subclass has a `name`, which it publishes anew with every `period`-th change."""

    def __init__(self, folder, address):
        self.publications = self.updates = self.failures = 0
        self.only_updates = False
        self._address, self._progress = address, Progress(folder, self.name)
        self._is_over = threading.Event()
        self._change(1, is_update=False)
        self._job = in_thread(self._run)

    def check(self):
        if self._job.done():
            self._job.result()

    def stop(self, seconds):
        self._is_over.set()
        self._job.result(seconds)

    def _run(self):
        for number in count(2):
            if self._is_over.wait(0.2):
                return
            try:
                self._change(number, self.only_updates or number % self.period > 0)
            except (nnburst.DeadObjectError, nnburst.DeviceUnavailableError):
                self.failures += 1

    def _change(self, number, is_update):
        self._progress.words[0] = number
        if is_update:
            nnburst.update(self.name, self.weights(number), address=self._address)
            self.updates += 1
        else:
            nnburst.publish(self.name, address=self._address, **self.version(number))
            self.publications += 1
        self._progress.words[1] = number


class ModelPublisher(Publisher):
    name, period = MODEL, 4

    def weights(self, number):
        return _onnx_models().layer_weights(number)

    def version(self, number):
        return {"model": _onnx_models().two_layers(number).SerializeToString(), "max_batch": 4}


class ObjectPublisher(Publisher):
    # Each publication starts two Pythons.
    name, period = OBJECT, 25
    weights = staticmethod(Versioned.weights)

    def version(self, number):
        return {"factory": Versioned, "args": [number], "batched": ["add"], "replicas": 2}


def _onnx_models():
    from tests.support import onnx_models  # Slow to import, and the clients do not need it.

    return onnx_models
