import os
import sys

sys.path.insert(0, os.environ["PYTHONPATH"])  # Triton's interpreter is isolated.

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        path = f"{arguments['model_repository']}/../../relu.onnx"
        self.session = onnxruntime.InferenceSession(
            path, settings, providers=["CPUExecutionProvider"]
        )

    def execute(self, requests):
        inputs = (triton.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        outputs = (triton.Tensor("y", self.session.run(None, {"x": x})[0]) for x in inputs)
        return [triton.InferenceResponse([y]) for y in outputs]
