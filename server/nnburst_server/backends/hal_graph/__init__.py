"""Runs the HAL's graphs, by lowering them to ONNX once their shapes are known."""
