"""Runs an ONNX graph on an accelerator and the CPU together."""
