"""Checks a call's names and shapes against a model's. No I/O."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from nnburst_shared.contract import shapes
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Array, Interface, Shape, TensorSpec

from .coercion import coerce


class ModelSignature:
    def __init__(self, interface: Interface) -> None:
        inputs, outputs, *_ = self.interface = interface
        self.inputs = {spec.name: spec for spec in inputs}
        self.outputs = {spec.name: spec for spec in outputs}
        self.required = tuple(spec.name for spec in inputs if not spec.optional)
        self.all_outputs = tuple(spec.name for spec in outputs if not spec.optional)
        # NumPy's own instances, which an unpickled dtype is not.
        self.numeric_dtypes = {s.name: np.dtype(s.dtype.type) for s in inputs if s.dtype != object}

    def feeds(self, inputs: Any) -> dict[str, Array]:
        """The inputs by name, as arrays of the model's dtypes."""
        feeds = inputs if type(inputs) is dict else dict(self.named(inputs))
        for name, value in feeds.items():
            if type(value) is not ndarray or value.dtype is not self.numeric_dtypes.get(name):
                feeds = feeds | {name: coerce(_find("input", self.inputs, name), value)}
        return feeds

    def wanted(self, outputs: Iterable[str] | None) -> tuple[str, ...]:
        if outputs is None:
            return self.all_outputs
        names = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        if not names:
            raise InvalidArgumentError("outputs is empty; leave it out to get them all")
        return tuple({_find("output", self.outputs, name).name: None for name in names})

    def complete_shapes(self, given: Any) -> dict[str, Shape]:
        """A shape for every input: as given, or as follows from the model and those given."""
        known: dict[str, Shape] = {}
        for name, extents in self.named({} if given is None else given).items():
            spec = _find("input", self.inputs, name)
            try:
                known[name] = shapes.merge("input", spec, tuple(map(operator.index, extents))) or ()
            except TypeError:
                raise InvalidArgumentError(
                    f"the shape of input {name!r} must be a sequence of ints, not {extents!r}"
                ) from None
        named = shapes.named_extents((self.inputs[name], shape) for name, shape in known.items())
        for name in (*known, *self.required):
            spec = self.inputs[name]
            shape = known[name] if name in known else shapes.predict(spec, named)
            if shape is None or not shapes.is_known(shape):
                raise InvalidArgumentError(
                    f"input {name!r} has the open shape {shapes.describe(spec)}; give all of its "
                    f"extents, as in bind({{{name!r}: (...)}})"
                )
            known[name] = shape
        return known

    def named(self, values: Any) -> Mapping[str, Any]:
        if isinstance(values, Mapping):
            return values
        if len(self.required) != 1:
            raise InvalidArgumentError(
                f"the model has the inputs {shapes.quoted(self.required)}; pass a dict with these "
                f"names, not {type(values).__name__}"
            )
        return {self.required[0]: values}


def _find(role: str, specs: Mapping[str, TensorSpec], name: str) -> TensorSpec:
    if not isinstance(name, str) or name not in specs:
        raise InvalidArgumentError(
            f"the model has no {role} {name!r}; it has {shapes.quoted(specs)}"
        )
    return specs[name]
