"""nnburst beside what people would pick instead. Every one runs the same ONNX Relu."""
