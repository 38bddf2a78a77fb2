"""built|missing: does nnburst's main job with the installed package, in a driver of its own."""

import os
import subprocess
import sys
import tempfile
import venv
import warnings
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime

import nnburst

MODEL, EIGHT = "examples/digits.onnx", {"pixels": np.ones((1, 5, 3), np.float32)}
DATA = {
    "nnburst": ["py.typed", "proto/hal.proto", "proto/open_inference.proto"],
    "nnburst_server": ["backends/opencl/kernels/common.cl"],
}


def use():
    expected = onnxruntime.InferenceSession(MODEL).run(None, EIGHT)[0]
    with nnburst.load(MODEL) as model:
        for _ in range(10):
            np.testing.assert_array_equal(model.run(EIGHT)["probabilities"], expected)
    with nnburst.patch_onnxruntime():
        patched = onnxruntime.InferenceSession(MODEL)
    np.testing.assert_array_equal(patched.run(None, EIGHT)[0], expected)
    with nnburst.share(lambda: np.arange(4)) as numbers:
        assert numbers.sum() == 6
    with tempfile.TemporaryDirectory() as other:
        venv.create(other, symlinks=True)
        for part in Path(np.__file__).parents[1].glob("numpy*"):
            (next(Path(other).glob("lib/*/site-packages")) / part.name).symlink_to(part)
        with nnburst.share("numpy:arange", args=[4], python=other) as numbers:
            assert numbers.sum() == 6
    nnburst.publish("reader", MODEL, max_batch=4)
    nnburst.update("reader", {"bias": 1000 * np.eye(10, dtype=np.float32)[3]})
    with nnburst.load("reader") as reader:
        assert reader.run(EIGHT)["probabilities"].argmax() == 3


is_missing = sys.argv[1] == "missing"
assert "site-packages" in nnburst.__file__
assert all(files(package).joinpath(name).is_file() for package in DATA for name in DATA[package])
assert not any(map(find_spec, ("ai_edge_litert", "pyopencl", "ray", "torch")))
with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", RuntimeWarning)
    os.environ["XDG_RUNTIME_DIR"] = folder
    os.environ.pop("NNBURST_ADDRESS", None)
    try:
        use()
        [log] = (
            os.path.join(r, n)
            for r, _, names in os.walk(folder)
            for n in names
            if n == "driver.log"
        )
        with open(log) as logged:
            said = logged.read()
    finally:
        subprocess.run([sys.executable, "-m", "nnburst", "stop"], check=True)
assert [warning.filename for warning in caught] == [__file__] * is_missing, caught
assert said.count("WARNING") == said.count("without its C extension") == is_missing, said
