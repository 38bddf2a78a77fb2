"""What tensor a driver buffer holds, given its roles. No I/O."""

from collections.abc import Sequence
from dataclasses import replace

from nnburst_shared.contract import shapes
from nnburst_shared.contract.errors import GeneralFailureError, InvalidArgumentError
from nnburst_shared.contract.types import Shape, TensorSpec


def combine(specs: Sequence[TensorSpec], dimensions: Shape | None) -> TensorSpec:
    if not specs:
        raise InvalidArgumentError("a buffer needs at least one role")
    first, shape = specs[0], dimensions
    for spec in specs:
        if (spec.dtype, spec.quantisation) != (first.dtype, first.quantisation):
            raise InvalidArgumentError(
                f"the roles {first.name!r} and {spec.name!r} differ in type or quantisation"
            )
        shape = shapes.merge("the role", spec, shape)
    combined = replace(first, name="", shape=shape, dimension_names=(), optional=False)
    if first.dtype.hasobject or not shapes.is_known(shape) or 0 in (shape or ()):
        raise GeneralFailureError(
            f"the driver keeps only numeric buffers of a known shape that is not empty, and this "
            f"has {shapes.describe(combined)}; give its dimensions"
        )
    return combined
