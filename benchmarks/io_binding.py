"""The quickest way to call ONNX Runtime from Python: with its inputs and outputs bound."""

import numpy as np


def bound_in_process(session, feeds):
    """Returns a function that runs the session, and returns the arrays that it has written."""
    binding, outputs = session.io_binding(), [np.zeros_like(y) for y in session.run(None, feeds)]
    for name, array in feeds.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for spec, array in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(spec.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run(_kept=feeds):
        session.run_with_iobinding(binding)
        return outputs

    return run
