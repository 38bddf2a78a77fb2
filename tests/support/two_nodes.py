"""FOLDER: a Ray cluster of two nodes, each of which starts a driver of its own."""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import ray

import nnburst
from nnburst.cli.control import read_status
from tests.support import onnx_models, sequence_models
from tests.support.cluster import on, two_nodes
from tests.support.drivers import Driver, kill

folder = Path(sys.argv[1])


@ray.remote
def run(model, x):
    return model.run([x] * 500)["y"][0]


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self, model):
        self.model = model

    def run(self, x):
        return self.model.run([x] * 500)["y"][0]


def far_loads():
    return Path(f"{sockets['far']}.logs/driver.log").read_text().count("is ready")


with two_nodes(folder) as sockets, Driver(folder) as own:
    plain, split = (
        onnx_models.save(onnx_models.add(1), folder / "plain.onnx"),
        folder / "split.onnx",
    )
    onnx.save(
        onnx_models.add(np.full(500, 2)), split, save_as_external_data=True, location="weights"
    )
    models = [nnburst.load(path, address=own.address) for path in (plain, split)]
    plain.unlink()  # Even before it is first sent.
    assert [ray.get(on("near", run).remote(model, 1)) for model in models] == [2, 3]
    assert sum(model["executions"] for model in own.status()["models"]) == 2

    # The far node lacks one file, and has another model under the other's name.
    onnx_models.save(onnx_models.add(50), split)
    (folder / "weights").unlink()
    for amount, model in enumerate(models, 1):
        assert ray.get([on("far", run).remote(model, x) for x in range(6)]) == [
            x + amount for x in range(6)
        ]
        assert ray.get(on("far", run).remote(model, 0)) == amount
    actors = [on("far", Actor).remote(model) for model in models]
    assert ray.get([actor.run.remote(5) for actor in actors]) == [6, 7]
    assert far_loads() == 2

    pending = [actors[n % 2].run.remote(n) for n in range(400)]
    ray.get(pending[20])
    kill(psutil.Process(read_status(sockets["far"])["pid"]))
    pending += [actors[n % 2].run.remote(n) for n in range(400, 420)]
    assert ray.get(pending) == [n + 1 + n % 2 for n in range(420)]
    assert ray.get(on("far", run).remote(models[0], 8)) == 9
    assert far_loads() == 4
    assert pickle.loads(pickle.dumps(models[0])).run([1])["y"][0] == 2

    # State does not travel. A task is told so only if there was some.
    summing = sequence_models.running_sum([500]).SerializeToString()
    summing = nnburst.load(summing, address=own.address, state={"next_total": "total"})
    assert ray.get(on("far", run).remote(summing, 3)) == 3
    summing.run([1] * 500)
    with pytest.raises(nnburst.StateLostError, match="pickle"):
        ray.get(on("far", run).remote(summing, 3))
    summing.reset()
    assert ray.get(on("far", run).remote(summing, 3)) == 3
