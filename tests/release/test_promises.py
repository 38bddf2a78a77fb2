"""What a release offered still works. `make check-release` installs the release and runs these."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnburst
from nnburst import hal
from tests.support import onnx_models as models
from tests.support import real_models
from tests.support.drivers import ROOT, Driver
from tests.support.needs import need

RELEASE = ROOT / ".venv-release"
OLD_PYTHON, OLD_SOURCE = RELEASE / "bin/python", RELEASE / "source"
REFUSAL = [["_", "VAR_POSITIONAL", None], ["__", "VAR_KEYWORD", None]]
"""The parameters of the release's methods that only raised, whatever they were given."""
pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(autouse=True)
def release():
    need(OLD_PYTHON.exists(), "the release, which `make check-release` installs")
    where = output_of(OLD_PYTHON, "-c", "import nnburst; print(nnburst.__file__)")
    assert Path(where).is_relative_to(RELEASE)


def output_of(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def test_names_arguments_flags_and_wire_fields_remain():
    script = Path(__file__).with_name("surface.py")
    old, new = (json.loads(output_of(python, script)) for python in (OLD_PYTHON, sys.executable))
    assert len(old) > 1000 and not old.keys() - new.keys()
    for name, parameters in old.items():
        if parameters is not None and parameters != REFUSAL:
            positional = [p for p in parameters if p[1] != "KEYWORD_ONLY"]
            assert new[name][: len(positional)] == positional, name
            assert all(parameter in new[name] for parameter in parameters), name
            added = [p for p in new[name] if p not in parameters]
            assert all(default or kind.startswith("VAR") for _, kind, default in added), name


def old_tests(python, *selection):
    paths = [f"tests/integration/{name}" for name in selection]
    # The one test that is left out expects client and driver to have one version.
    command = python, "-m", "pytest", "-q", "-k", "not test_device_describes_itself", *paths
    folders = {"NNBURST_TEST_MODELS": str(real_models.MODELS), "PYTHONPATH": f"{RELEASE}/libraries"}
    output_of(*command, cwd=OLD_SOURCE, env=os.environ | folders)


def test_its_examples_run_on_todays_code():
    examples = "test_cli.py::test_demo_and_bench", "test_ray.py::test_the_ray_data_example"
    old_tests(sys.executable, "test_examples.py", "test_manual.py", *examples)


def test_its_client_and_its_backend_work_with_todays_driver():
    """The release's own tests, which `tools/install_release.sh` points at today's driver."""
    topics = "asyncio batching buffers crashes fences graphs hal model ranking wire"
    old_tests(OLD_PYTHON, *(f"test_{topic}.py" for topic in topics.split()))


def test_its_caches_and_pickled_models_open(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    path = models.save(models.add(1), folder / "served.onnx")
    script = """if True:
        import pickle, subprocess, sys, nnburst
        from nnburst import hal
        from nnburst._ray import Origin
        folder, path = sys.argv[1:]
        address = f"unix:{folder}/driver.sock"
        command = [sys.executable, "-m", "nnburst", "serve", path, "--address", address]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
            next(line for line in driver.stderr if "listening" in line)
            builder = hal.ModelBuilder()
            graph = builder.build({"y": builder.add(builder.input("x", [1]), [1.0])})
            sources = path, open(path, "rb").read(), "served", graph
            loaded = [nnburst.load(source, address=address, threads=1) for source in sources]
            object.__setattr__(loaded[0]._link.recipe, "origin", Origin("node", b""))
            with open(f"{folder}/pickle", "wb") as file:
                pickle.dump((loaded, graph), file)
            cache = hal.Cache(f"{folder}/model", f"{folder}/data", bytes(32))
            hal.connect(address).device().prepare_model(path, cache=cache)
            driver.terminate()
    """
    output_of(OLD_PYTHON, "-c", script, folder, path)
    with Driver(folder, path) as driver, hal.connect(driver.address) as connection:
        loaded, graph = pickle.loads((folder / "pickle").read_bytes())
        for model in *loaded, nnburst.load(graph, address=driver.address):
            with model, pickle.loads(pickle.dumps(model)) as again:
                assert model.run([1])["y"] == again.run([1])["y"] == 2
                assert model.inputs == again.inputs and model.inputs[0].name == "x"
        cache, y = hal.Cache(folder / "model", folder / "data", bytes(32)), np.zeros(1, np.float32)
        prepared = connection.device().prepare_model_from_cache(cache)
        prepared.execute(hal.Request([np.float32([4])], [y]))
        assert y == 5
