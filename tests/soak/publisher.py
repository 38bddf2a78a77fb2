"""Keeps changing the name that the soak's clients follow."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np

import nnburst
from tests.support import onnx_models

NAME = "changing"


class Publisher:
    def __init__(self, folder, address):
        self.changes = 0
        self._address, self._is_over = address, threading.Event()
        self._published = np.memmap(folder / "published", np.int64, "w+", shape=1)
        self._job = ThreadPoolExecutor(1).submit(self._run)

    def stop(self):
        self._is_over.set()
        self._job.result()

    def _run(self):
        is_there = False
        for number in count(1):
            try:
                if is_there and number % 4:
                    nnburst.update(NAME, onnx_models.layer_weights(number), address=self._address)
                else:
                    content = onnx_models.two_layers(number).SerializeToString()
                    nnburst.publish(NAME, content, address=self._address, max_batch=4)
            except (nnburst.DeadObjectError, nnburst.DeviceUnavailableError):
                is_there = False
            except nnburst.InvalidArgumentError as error:
                assert "neither a file nor a served model" in str(error)
                is_there = False
            else:
                self._published[0], is_there = number, True
                self.changes += 1
            if self._is_over.wait(0.1):
                return
