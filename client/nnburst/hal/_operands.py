"""Operands from NumPy's terms. No I/O."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.graph.types import DTYPES, Lifetime, Operand, OperandType, Subgraph

_TYPE_OF_DTYPE = {
    "float64": OperandType.TENSOR_FLOAT32,
    "float32": OperandType.TENSOR_FLOAT32,
    "float16": OperandType.TENSOR_FLOAT16,
    "int64": OperandType.TENSOR_INT32,
    "int32": OperandType.TENSOR_INT32,
    "bool": OperandType.TENSOR_BOOL8,
    "uint8": OperandType.TENSOR_QUANT8_ASYMM,
    "int8": OperandType.TENSOR_QUANT8_ASYMM_SIGNED,
    "uint16": OperandType.TENSOR_QUANT16_ASYMM,
    "int16": OperandType.TENSOR_QUANT16_SYMM,
}


def tensor(
    shape: Sequence[int] = (),
    dtype: DTypeLike = "float32",
    *,
    scale: float | Sequence[float] = 0.0,
    zero_point: int = 0,
    channel_dim: int = 0,
    symmetric: bool = False,
) -> Operand:
    """A tensor operand. An extent of -1 is open, and no shape is an open rank.

    8-bit and 16-bit integers are quantised. With a scale for each channel, int8 is per-channel.
    """
    if (kind := _TYPE_OF_DTYPE.get(np.dtype(dtype).name)) is None:
        raise InvalidArgumentError(f"the HAL has no tensors of {np.dtype(dtype)}")
    is_signed_8 = kind == OperandType.TENSOR_QUANT8_ASYMM_SIGNED
    # Rounded as the wire rounds them, so that scales compare here as they will in the driver.
    scales = np.asarray(scale, np.float32)
    if scales.ndim:
        kind = OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL if is_signed_8 else kind
        return Operand(
            kind, tuple(shape), channel_scales=tuple(scales.tolist()), channel_dim=channel_dim
        )
    kind = OperandType.TENSOR_QUANT8_SYMM if is_signed_8 and symmetric else kind
    return Operand(kind, tuple(shape), float(scales), zero_point)


def stored_as(values: Any, operand: Operand) -> bytes:
    """Floats round to the operand's precision. Any other change of value is refused."""
    dtype = DTYPES[operand.type]
    try:
        with np.errstate(all="ignore"):
            array = np.asarray(values).astype(dtype)
        if dtype.kind == "f" or np.array_equal(array, values):
            return array.tobytes()
    except (TypeError, ValueError):
        pass
    raise InvalidArgumentError(f"{OperandType(operand.type).name} cannot hold {str(values)[:100]}")


def relocated(
    subgraph: Subgraph, offset: int, pools: Sequence[int], first_subgraph: int
) -> Subgraph:
    """For a model in which its values, pools and subgraphs lie further on."""

    def move(operand: Operand) -> Operand:
        at = operand.location
        match operand.lifetime:
            case Lifetime.CONSTANT_COPY:
                at = at._replace(offset=at.offset + offset)
            case Lifetime.CONSTANT_POOL:
                at = at._replace(pool_index=pools[at.pool_index])
            case Lifetime.SUBGRAPH:
                at = at._replace(offset=at.offset + first_subgraph)
        return operand._replace(location=at)

    return subgraph._replace(operands=list(map(move, subgraph.operands)))
