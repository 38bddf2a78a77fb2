"""ONNX Runtime's CUDA provider, where onnxruntime-gpu and a GPU are there."""

import numpy as np
import onnxruntime as ort
import pytest

import nnburst
from tests.support import onnx_models as models

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
pytestmark = pytest.mark.skipif(CUDA not in ort.get_available_providers(), reason="needs a GPU")


def test_each_call_has_its_own_answer(load):
    model = load(models.add(1, [4]), device="cuda")
    call = model.bind()
    for step in range(6):
        call.inputs["x"] = x = np.full(4, step, np.float32)
        call.run()
        np.testing.assert_equal([call.outputs["y"], model.run(x)["y"]], [x + 1] * 2)


def test_numbered_devices(load):
    assert load(models.add(1), device="cuda:0").run([1])["y"] == 2
    with pytest.raises(nnburst.DeviceUnavailableError, match="no cuda:99"):
        load(models.add(1), device="cuda:99")
    with pytest.raises(nnburst.InvalidArgumentError, match="does not fit"):
        load(models.add(1), device="cuda:1", options={"provider_options": {"device_id": 0}})


def test_patched_session_has_the_engines_providers(driver):
    content, providers = models.add(1).SerializeToString(), [(CUDA, {"device_id": 0}), CPU]
    theirs = ort.InferenceSession(content, providers=providers)
    with nnburst.patch_onnxruntime(address=driver.address):
        ours = ort.InferenceSession(content, providers=providers)
    assert ours.get_providers() == theirs.get_providers() == [CUDA, CPU]
    assert ours.get_provider_options() == theirs.get_provider_options()
    assert ours.get_tuning_results() == theirs.get_tuning_results()
    assert [ours.run(None, {"x": [x]})[0][0] for x in (1.0, 2.0, 3.0)] == [2, 3, 4]
