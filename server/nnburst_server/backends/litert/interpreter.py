"""LiteRT's Python interpreter, and a model's inputs and outputs as it tells them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnburst_shared.contract.elements import STRING
from nnburst_shared.contract.types import UNKNOWN, Array, Quantisation, Shape, TensorSpec

_DEFAULT_SIGNATURE = "serving_default"
_PRIVATE_METHODS = (
    *("AllocateTensors", "GetSubgraphIndexFromSignature", "GetTensor", "Invoke"),
    *("ResizeInputTensor", "SetTensor", "TensorSize"),
)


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
        if signature:
            self._signed = interpreter.get_signature_runner(signature)
        # The runner's own call can neither give an empty result, nor skip allocating.
        self._engine: Any = getattr(interpreter, "_interpreter", None)
        if not all(hasattr(self._engine, name) for name in _PRIVATE_METHODS):
            self._engine = None
        self.signature = signature
        has_subgraph = signature and self._engine
        self._subgraph = (
            self._engine.GetSubgraphIndexFromSignature(signature) if has_subgraph else 0
        )
        self._shapes: list[Shape] | None = None
        self._describe()
        self._declared = [tuple(details["shape"].tolist()) for details in self.inputs.values()]

    def allocate_as_declared(self) -> None:
        """Afterwards `outputs` has the shapes that follow from those in the file."""
        if self._engine:
            self._engine.AllocateTensors(self._subgraph)
        else:
            self._interpreter.allocate_tensors()
        self._shapes = self._declared
        self._describe()

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
        engine, subgraph = self._engine, self._subgraph
        if not engine:
            return self._run_publicly(feeds, wanted)
        if (shapes := [array.shape for array in feeds.values()]) != self._shapes:
            self._shapes = []  # In case it fails halfway.
            for name, array in feeds.items():
                extents = np.array(array.shape, np.int32)
                engine.ResizeInputTensor(self.inputs[name]["index"], extents, False, subgraph)
            engine.AllocateTensors(subgraph)
            self._shapes = shapes
        for name, array in feeds.items():
            if array.dtype.hasobject and not array.ndim:
                # The engine takes a scalar's raw bytes, which for an object are its address.
                text = array.item().encode()
                array = np.ndarray((), f"S{len(text)}", text)
            engine.SetTensor(self.inputs[name]["index"], array, subgraph)
        engine.Invoke(subgraph)
        return [self._result(name) for name in wanted]

    def _run_publicly(self, feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
        """For a version of LiteRT whose private attributes have changed."""
        if self._signed:
            return list(map(self._signed(**feeds).get, wanted))
        interpreter = self._interpreter
        if (shapes := [array.shape for array in feeds.values()]) != self._shapes:
            self._shapes = []
            for name, array in feeds.items():
                interpreter.resize_tensor_input(self.inputs[name]["index"], array.shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for name, array in feeds.items():
            interpreter.set_tensor(self.inputs[name]["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(self.outputs[name]["index"]) for name in wanted]

    def _describe(self) -> None:
        if signed := self._signed:
            self.inputs, self.outputs = signed.get_input_details(), signed.get_output_details()
        else:
            self.inputs = _by_name(self._interpreter.get_input_details())
            self.outputs = _by_name(self._interpreter.get_output_details())

    def _result(self, name: str) -> Array:
        details = self.outputs[name]
        try:
            result: Array = self._engine.GetTensor(details["index"], self._subgraph)
        except ValueError:  # It refuses an empty tensor that has no memory.
            if (shape := self._engine.TensorSize(details["index"], self._subgraph)).all():
                raise
            return np.empty(shape, spec_of(name, details).dtype)
        return result


def _by_name(tensors: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Converters leave some names empty or equal; those get their position."""
    names = [details["name"] for details in tensors]
    return {
        name if name and names.count(name) == 1 else f"{name}:{position}": details
        for position, (name, details) in enumerate(zip(names, tensors, strict=True))
    }


def spec_of(name: str, details: dict[str, Any], is_shape_a_hint: bool = True) -> TensorSpec:
    dtype, shape = np.dtype(details["dtype"]), tuple(details["shape_signature"].tolist())
    scale, zero_point = details["quantization"]
    return TensorSpec(
        name,
        STRING if dtype.kind == "S" else dtype,
        shape,
        # The format names no extents. By custom an open first one is the batch.
        tuple("batch" if (axis, n) == (0, UNKNOWN) else "" for axis, n in enumerate(shape)),
        quantisation=Quantisation(scale, zero_point) if scale else None,
        is_shape_a_hint=is_shape_a_hint,
    )
