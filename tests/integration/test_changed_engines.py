"""With an engine whose C API or private attributes have changed, calls take the public way."""

import numpy as np
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support import tflite_models
from tests.support.needs import need_module

# Each is run in the driver's processes before anything else.
NO_C_API = """
import onnxruntime
def refuse(self, path):
    raise RuntimeError("no libraries")
onnxruntime.SessionOptions.register_custom_ops_library = refuse
"""
SILENT_C_API = NO_C_API.replace('raise RuntimeError("no libraries")', "pass")
HIDING = """
import {module} as engine
real = engine.{name}
class Wrapper:
    def __init__(self, *args, **keywords):
        self.__real = real(*args, **keywords)
    def __getattr__(self, name):
        if name == "{private}":
            {instead}
        return getattr(self.__real, name)
engine.{name} = Wrapper
"""
SESSION = {"module": "onnxruntime", "name": "InferenceSession", "private": "_sess"}
INTERPRETER = {
    "module": "ai_edge_litert.interpreter",
    "name": "Interpreter",
    "private": "_interpreter",
}
MISSING, CHANGED = "raise AttributeError(name)", "return type('New', (), {'run': lambda s: 0})()"


@pytest.fixture
def changed_driver(start_driver, folder):
    def start(change):
        (folder / "sitecustomize.py").write_text(change)
        return start_driver(prefix=["env", f"PYTHONPATH={folder}"])

    return start


def check(driver, source, expected, **keywords):
    with nnburst.load(source, address=driver.address, **keywords) as model:
        for rows in 1, 1, 1, 1, 3, 3, 1:
            x = np.arange(-rows, 3 * rows, dtype=np.float32).reshape(rows, 4)
            np.testing.assert_array_equal(*model.run(x).values(), expected(x))


@pytest.mark.parametrize(
    "change",
    [NO_C_API, SILENT_C_API]
    + [NO_C_API + HIDING.format(instead=instead, **SESSION) for instead in (MISSING, CHANGED)],
    ids=["no C API", "silent C API", "no private session", "changed private session"],
)
def test_onnx_runtime(changed_driver, saved, change):
    driver = changed_driver(change)
    for keywords in {}, {"max_batch": 4}:
        check(driver, saved(models.relu(["n", 4])), lambda x: x.clip(0), **keywords)


@pytest.mark.parametrize("instead", [MISSING, CHANGED])
def test_litert(changed_driver, instead):
    need_module("ai_edge_litert")
    driver = changed_driver(HIDING.format(instead=instead, **INTERPRETER))
    rows = {"shape": [1, 4], "shapeSignature": [-1, 4]}
    for has_signature in False, True:
        content = tflite_models.chain([rows, rows], [("NEG", [0], [1])], [0], [1], has_signature)
        check(driver, content, np.negative, max_batch=4)
