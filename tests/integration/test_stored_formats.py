"""Each stored format opens, from a sample that an earlier commit wrote. Never write one again.

04fe084 wrote model1, graph and cache1, d4762ef wrote cache1-graph, 2e42196 wrote model2, proxy1
and proxy2, and the commits that added proxy3 and names1 wrote those.
In names1, words stand for paths.
Their driver's socket and `served.onnx`, which adds 1, lay in `_WRITTEN_IN`.
"""

import pickle
import shutil
import sys
import tempfile

import numpy as np
import pytest

import nnburst
from nnburst import hal
from tests.support.drivers import ROOT, Driver

SAMPLES = ROOT / "tests/data/stored"
_WRITTEN_IN = b"/tmp/nnburst-sample"
_CONFIG = """
models.served = {path = "served.onnx"}
models.words = {factory = "collections:Counter", args = ["aab"]}
"""


@pytest.fixture(scope="module")
def unpickle():
    """Points a sample at a new driver. The folders' names are equally long, so the pickle holds."""
    with tempfile.TemporaryDirectory(prefix="stored", dir="/tmp") as folder:
        assert len(folder) == len(_WRITTEN_IN)
        shutil.copy(SAMPLES / "served.onnx", folder)
        with open(config := f"{folder}/config.toml", "w") as file:
            file.write(_CONFIG)
        with Driver(folder, "--config", config):
            yield lambda name: pickle.loads(
                (SAMPLES / f"{name}.pickle").read_bytes().replace(_WRITTEN_IN, folder.encode())
            )


@pytest.mark.parametrize("source", ["path", "bytes", "name", "graph"])
@pytest.mark.parametrize("sample", ["model1", "model2"])
def test_a_pickled_model(unpickle, sample, source):
    with unpickle(sample)[source] as model, pickle.loads(pickle.dumps(model)) as again:
        assert model.run([1])["y"] == again.run([1])["y"] == 2
        assert model.inputs == again.inputs and model.inputs[0].name == "x"


def test_a_pickled_graph(unpickle, driver):
    with nnburst.load(unpickle("graph"), address=driver.address) as model:
        assert model.run([1])["y"] == 2


@pytest.mark.parametrize("sample", ["proxy1", "proxy2", "proxy3"])
def test_a_pickled_proxy(unpickle, sample):
    if sample != "proxy2" and sys.version_info[:2] != (3, 11):
        pytest.skip("its factory opens only under the Python that pickled it")
    with unpickle(sample) as counter, pickle.loads(pickle.dumps(counter)) as again:
        assert counter.most_common() == again.most_common() == [("a", 2), ("b", 1)]


def test_the_names_of_a_dead_driver(folder):
    shutil.copytree(SAMPLES / "names1", folder, dirs_exist_ok=True)
    (folder / "driver.sock.names").mkdir(0o700)
    for record in (folder / "records").iterdir():
        text = record.read_text().replace("FOLDER", str(folder)).replace("ROOT", str(ROOT))
        (folder / "driver.sock.names" / record.name).write_text(
            text.replace("PYTHON", sys.executable)
        )
    with Driver(folder) as driver:
        for name, added in ("single", 2), ("external", 1):
            with nnburst.load(name, address=driver.address) as model:
                assert (model.run([0, 0, 0, 0])["y"][0], model.version) == (added, added)
        if sys.version_info[:2] == (3, 11):  # A factory opens only under the Python that stored it.
            with nnburst.share(name="object", address=driver.address) as weights:
                assert weights.values() == [3] * 3


@pytest.mark.parametrize("feature_level", [7, 8])
@pytest.mark.parametrize(("sample", "added"), [("cache1", 1), ("cache1-graph", 6)])
def test_a_compilation_cache(driver, feature_level, sample, added):
    cache = hal.Cache(SAMPLES / f"{sample}.model", SAMPLES / f"{sample}.data", bytes(32))
    x, y = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    with hal.connect(driver.address, feature_level) as connection:
        connection.device().prepare_model_from_cache(cache).execute(hal.Request([x], [y]))
    assert (y == x + added).all()
