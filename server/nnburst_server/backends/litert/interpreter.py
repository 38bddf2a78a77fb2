"""LiteRT's Python interpreter, and a model's inputs and outputs as it tells them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnburst_shared.contract.elements import STRING
from nnburst_shared.contract.types import UNKNOWN, Array, Quantisation, TensorSpec

_DEFAULT_SIGNATURE = "serving_default"


class Interpreter:
    """An interpreter, for one call at a time. It copies, since LiteRT cannot run under a view."""

    def __init__(self, interpreter: Any, signature: str) -> None:
        self._interpreter = interpreter
        self._signed = None
        offered = sorted(interpreter.get_signature_list())
        if not signature and offered:
            signature = offered[0] if len(offered) == 1 else _DEFAULT_SIGNATURE
        if signature and signature not in offered:
            raise ValueError(f"it has no signature {signature!r}; choose one of {offered}")
        interpreter.allocate_tensors()
        if signature:
            self._signed = signed = interpreter.get_signature_runner(signature)
            self.inputs, self.outputs = signed.get_input_details(), signed.get_output_details()
        else:
            self.inputs = _by_name(interpreter.get_input_details())
            self.outputs = _by_name(interpreter.get_output_details())
        self._shapes = [tuple(details["shape"]) for details in self.inputs.values()]

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
        if self._signed:
            results = self._signed(**feeds)
            return [results[name] for name in wanted]
        interpreter = self._interpreter
        if (shapes := [array.shape for array in feeds.values()]) != self._shapes:
            self._shapes = []  # In case it fails halfway.
            for name, array in feeds.items():
                interpreter.resize_tensor_input(self.inputs[name]["index"], array.shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for name, array in feeds.items():
            interpreter.set_tensor(self.inputs[name]["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(self.outputs[name]["index"]) for name in wanted]


def _by_name(tensors: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Converters leave some names empty or equal; those get their position."""
    names = [details["name"] for details in tensors]
    return {
        name if name and names.count(name) == 1 else f"{name}:{position}": details
        for position, (name, details) in enumerate(zip(names, tensors, strict=True))
    }


def spec_of(name: str, details: dict[str, Any]) -> TensorSpec:
    dtype, shape = np.dtype(details["dtype"]), tuple(details["shape_signature"].tolist())
    scale, zero_point = details["quantization"]
    return TensorSpec(
        name,
        STRING if dtype.kind == "S" else dtype,
        shape,
        # The format names no extents. By custom an open first one is the batch.
        tuple("batch" if (axis, n) == (0, UNKNOWN) else "" for axis, n in enumerate(shape)),
        quantisation=Quantisation(scale, zero_point) if scale else None,
    )
