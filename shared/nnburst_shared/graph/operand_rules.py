"""The HAL's rules for one operand. Each raises ValueError with the reason. No I/O."""

import math

import numpy as np

from ..contract import limits, shapes
from ..contract.types import UNKNOWN
from .types import (
    CONSTANT_LIFETIMES,
    DTYPES,
    EXTENSION_SHIFT,
    QUANTISED_TYPES,
    TENSOR_TYPES,
    Lifetime,
    Location,
    Model,
    Operand,
    OperandType,
    declared_shape,
)

_ZERO_POINTS = {
    kind: range(np.iinfo(DTYPES[kind]).min, np.iinfo(DTYPES[kind]).max + 1)
    for kind in OperandType
    if "ASYMM" in kind.name
}
_NOWHERE = Location()


def check_operand(operand: Operand, model: Model) -> None:
    if not 0 <= operand.lifetime < len(Lifetime):
        raise ValueError(f"{operand.lifetime} is no lifetime")
    if is_extension(operand.type, model):
        if operand.scale or operand.zero_point:
            raise ValueError("an extension's type has no scale or zero point")
    elif 0 <= operand.type < len(OperandType):
        _check_quantisation(operand, OperandType(operand.type))
        if operand.dimensions and operand.type not in TENSOR_TYPES:
            raise ValueError(f"a scalar has no dimensions, and it has {operand.dimensions}")
    else:
        raise ValueError(f"{operand.type} is no operand type")
    if len(operand.dimensions) > limits.RANK:
        raise ValueError(
            f"its rank of {len(operand.dimensions)} is past the limit of {limits.RANK}"
        )
    if min(operand.dimensions, default=0) < UNKNOWN:
        raise ValueError(f"its dimensions {operand.dimensions} have a negative extent")
    if math.prod(max(1, extent) for extent in operand.dimensions) > limits.GRAPH_TENSOR_ELEMENTS:
        raise ValueError(f"it has more than the limit of {limits.GRAPH_TENSOR_ELEMENTS} elements")
    _check_location(operand, model)


def is_extension(code: int, model: Model) -> bool:
    if (prefix := code >> EXTENSION_SHIFT) <= 0:
        return False
    if all(prefix != known for _, known in model.extension_name_to_prefix):
        raise ValueError(f"its type {code:#x} has a prefix that extension_name_to_prefix lacks")
    return True


def _check_quantisation(operand: Operand, kind: OperandType) -> None:
    is_per_channel = kind == OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
    if kind in QUANTISED_TYPES and not is_per_channel:
        scale_fits = 0 < operand.scale < math.inf
    else:  # A bias has a scale.
        scale_fits = not operand.scale or (kind == OperandType.TENSOR_INT32 and operand.scale > 0)
    if not scale_fits:
        raise ValueError(f"{kind.name} cannot have the scale {operand.scale}")
    if operand.zero_point not in _ZERO_POINTS.get(kind, (0,)):
        raise ValueError(f"{kind.name} cannot have the zero point {operand.zero_point}")
    scales, axis = operand.channel_scales, operand.channel_dim
    if not is_per_channel:
        if scales or axis:
            raise ValueError(f"{kind.name} has no channel scales")
    elif not 0 <= axis < len(operand.dimensions) or len(scales) != operand.dimensions[axis]:
        raise ValueError(
            f"it needs one scale for each entry of axis {axis} of {operand.dimensions}, "
            f"and has {len(scales)}"
        )
    elif not scales or not all(0 < scale < math.inf for scale in scales):
        raise ValueError("its channel scales must be positive")


def _check_location(operand: Operand, model: Model) -> None:
    lifetime, at = operand.lifetime, operand.location
    if (lifetime == Lifetime.SUBGRAPH) != (operand.type == OperandType.SUBGRAPH):
        raise ValueError("the type SUBGRAPH and the lifetime SUBGRAPH go together")
    if lifetime == Lifetime.SUBGRAPH:
        if at != Location(offset=at.offset) or not 0 <= at.offset < len(model.referenced):
            raise ValueError(f"{at} is none of the {len(model.referenced)} referenced subgraphs")
    elif lifetime in CONSTANT_LIFETIMES:
        _check_constant(operand, model)
    elif at != _NOWHERE:
        raise ValueError(f"{Lifetime(lifetime).name} has no location, and it has {at}")


def _check_constant(operand: Operand, model: Model) -> None:
    at, in_pool = operand.location, operand.lifetime == Lifetime.CONSTANT_POOL
    if not 0 <= at.pool_index < (len(model.pools) if in_pool else 1):
        raise ValueError(f"it is in pool {at.pool_index}, which does not exist")
    size = len(model.pools[at.pool_index].buf if in_pool else model.operand_values)
    if at.padding or at.offset < 0 or at.length <= 0 or at.offset + at.length > size:
        raise ValueError(f"{at} does not lie, without padding, within the {size} bytes there are")
    if dtype := DTYPES.get(operand.type):
        if not shapes.is_known(declared_shape(operand)):
            raise ValueError(f"a constant needs a full shape, and it has {operand.dimensions}")
        if at.length != (needed := math.prod(operand.dimensions) * dtype.itemsize):
            raise ValueError(f"its shape takes {needed} bytes, and its length is {at.length}")
