"""The soak's drivers. There are four, since a tight budget would keep unloading all the rest."""

import os
import subprocess
import sys

import numpy as np

import nnburst
from tests.support import fake_gpu, onnx_models, sequence_models
from tests.support.drivers import ROOT, SEARCH_PATH
from tests.support.onnx_models import node, value

from .language_calls import LANGUAGE
from .objects import GPU_MB
from .publisher import MODEL, OBJECT, ModelPublisher, ObjectPublisher
from .scarce_calls import GPU_MEMORY_MB, HEAVY, MEMORY_MB, REGISTERS
from .stage import PATIENCE, Stage

HANG_TIMEOUT = 2


def negating_model():
    """y = -x, and `copies` holds n copies of x's largest element."""
    nodes = [
        node("Neg", ["x"], ["y"]),
        node("ReduceMax", ["x"], ["largest"]),
        node("Unsqueeze", ["n", "axis"], ["shape"]),
        node("Expand", ["largest", "shape"], ["copies"]),
    ]
    inputs = [value("x", ["size"], "int64"), value("n", [], "int64")]
    outputs = [value("y", ["size"], "int64"), value("copies", ["count"], "int64")]
    return onnx_models.build(nodes, inputs, outputs, axis=np.int64([0]))


class Main(Stage):
    name = "main"
    models = "soak", "stream", MODEL, "negator", "doubler", "crowd", "bank", "reciter", OBJECT
    weights = {"client": 4, "daemon": 1, **dict.fromkeys(models, 2), "soak": 4}  # noqa: RUF012
    can_freeze = True

    def prepare(self):
        onnx_models.save(sequence_models.running_sum(), self.folder / "stream.onnx")
        served = onnx_models.save(negating_model(), self.folder / "soak.onnx")
        return served, f"--hang-timeout={HANG_TIMEOUT}"

    def begin(self):
        for kind in ModelPublisher, ObjectPublisher:
            self.publishers.append(kind(self.folder, self.driver.address))

    def finish(self):
        super().finish()
        for publisher in self.publishers:
            publisher.stop(PATIENCE)
            nnburst.unpublish(publisher.name, address=self.driver.address)


class Memory(Stage):
    name = "memory"
    weights = {"client": 1, "daemon": 0.3, **dict.fromkeys(HEAVY, 0.5)}  # noqa: RUF012

    def prepare(self):
        return [f"--memory={MEMORY_MB}M"]

    def finish(self):
        super().finish()
        assert "--memory is used up" in self.driver.log.read_text(), "nothing was unloaded"


class Gpu(Stage):
    name = "gpu"
    models = REGISTERS
    weights = {"client": 1, "daemon": 0.3, **dict.fromkeys(models, 0.7)}  # noqa: RUF012
    # The fake GPU is host memory, and a model that has woken keeps its copy for a while.
    swing_mb = 1.1 * GPU_MB

    def prepare(self):
        fake_gpu.build(self.folder)
        gpu = fake_gpu.Gpu(self.folder, 100_000)
        libraries = filter(None, (str(self.folder), os.environ.get("LD_LIBRARY_PATH")))
        variables = {"FAKE_GPU": gpu.path, "FAKE_GPU_STALL": gpu.stall}
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(libraries)
        self.client_prefix = ["env", *(f"{name}={text}" for name, text in variables.items())]
        self.driver_prefix = [*self.client_prefix, f"PYTHONPATH={self.folder}:{SEARCH_PATH}"]
        return [f"--gpu-memory={GPU_MEMORY_MB}Mi"]

    def finish(self):
        wakes = sum(row["wakes"] for row in self.driver.status()["models"])
        print(f"{wakes} wakes on the GPU since its workers last started")
        assert wakes
        super().finish()


class Language(Stage):
    name = "language"
    models = (LANGUAGE,)
    # Its worker takes seconds to start.
    weights = {"client": 1, "daemon": 0.1, LANGUAGE: 0.4}  # noqa: RUF012
    # On AMD's processors oneDNN keeps code for 1,024 shapes, whose 250 MB would look like a leak.
    client_prefix = "env", "ONEDNN_PRIMITIVE_CACHE_CAPACITY=16", "LRU_CACHE_CAPACITY=16"
    swing_mb = 8

    def begin(self):
        command = [sys.executable, "-m", "tests.soak.greedy_answers", self.folder]
        self.helpers.append(subprocess.Popen(command, cwd=ROOT))


STAGES = {stage.name: stage for stage in (Main, Memory, Gpu, Language)}
