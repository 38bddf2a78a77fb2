"""A peer's module has `connect(folder, x, number)`, which returns a function that gives Relu(x).

If it has a server of its own, it also has `serve(folder)`, which says "ready" and never returns.
"""

import numpy as np


def model_path(folder):
    return f"{folder}/relu.onnx"


def session(folder):
    import onnxruntime  # Not in the clients of a server, whose memory is counted.

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        model_path(folder), settings, providers=["CPUExecutionProvider"]
    )


def sample(size, number):
    return np.random.default_rng(number).normal(size=size // 4).astype(np.float32)
