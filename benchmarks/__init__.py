import tests  # noqa: F401 (sets the environment for ONNX Runtime)
