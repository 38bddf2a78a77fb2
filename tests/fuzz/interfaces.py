"""A model's interface with one tensor of each awkward kind."""

import numpy as np

from nnburst_shared.contract.types import Interface, TensorSpec

FLOAT, STRING = np.dtype("float32"), np.dtype(object)
INTERFACE = Interface(
    inputs=(
        TensorSpec("x", FLOAT, (-1, 2), ("n", "")),
        TensorSpec("text", STRING, (-1,), optional=True),
        TensorSpec("any", np.dtype("int64"), None, optional=True),
        TensorSpec("hinted", np.dtype("bool"), (1,), optional=True, is_shape_a_hint=True),
    ),
    outputs=(
        TensorSpec("y", FLOAT, (-1, 2), ("n", "")),
        TensorSpec("z", np.dtype("uint8"), (1, 4), is_shape_a_hint=True),
    ),
)
