"""A graph model, as Android's HAL describes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..contract.types import UNKNOWN, ExtensionPrefix, Shape
from ..proto import hal_pb2 as pb

OperationType = IntEnum("OperationType", pb.Operation.Type.items())  # type: ignore[misc]
EXTENSION_SHIFT = 16
"""An extension's operand or operation type is prefix << 16 | code."""


class OperandType(IntEnum):
    FLOAT32 = 0
    INT32 = 1
    UINT32 = 2
    TENSOR_FLOAT32 = 3
    TENSOR_INT32 = 4
    TENSOR_QUANT8_ASYMM = 5
    BOOL = 6
    TENSOR_QUANT16_SYMM = 7
    TENSOR_FLOAT16 = 8
    TENSOR_BOOL8 = 9
    FLOAT16 = 10
    TENSOR_QUANT8_SYMM_PER_CHANNEL = 11
    TENSOR_QUANT16_ASYMM = 12
    TENSOR_QUANT8_SYMM = 13
    TENSOR_QUANT8_ASYMM_SIGNED = 14
    SUBGRAPH = 15


class Lifetime(IntEnum):
    TEMPORARY_VARIABLE = 0
    SUBGRAPH_INPUT = 1
    SUBGRAPH_OUTPUT = 2
    CONSTANT_COPY = 3
    CONSTANT_POOL = 4
    NO_VALUE = 5
    SUBGRAPH = 6


class FusedActivation(IntEnum):
    NONE = 0
    RELU = 1
    RELU1 = 2
    RELU6 = 3
    TANH = 4
    """This and SIGMOID are for recurrent operations."""
    SIGMOID = 6


class PaddingScheme(IntEnum):
    SAME = 1
    VALID = 2


_DTYPE_NAMES = "f4 i4 u4 f4 i4 u1 ? i2 f2 ? f2 i1 u2 i1 i1"
DTYPES: dict[int, np.dtype[Any]] = dict(enumerate(map(np.dtype, _DTYPE_NAMES.split())))
TENSOR_TYPES = frozenset(kind for kind in OperandType if kind.name.startswith("TENSOR_"))
QUANTISED_TYPES = frozenset(kind for kind in OperandType if "QUANT" in kind.name)
CONSTANT_LIFETIMES = Lifetime.CONSTANT_COPY, Lifetime.CONSTANT_POOL


class Location(NamedTuple):
    pool_index: int = 0
    offset: int = 0
    length: int = 0
    padding: int = 0


class Operand(NamedTuple):
    """An extent of 0 or -1 is unknown. A tensor without dimensions has an unknown rank."""

    type: int
    dimensions: Shape = ()
    scale: float = 0.0
    zero_point: int = 0
    lifetime: int = Lifetime.TEMPORARY_VARIABLE
    location: Location = Location()
    channel_scales: tuple[float, ...] = ()
    channel_dim: int = 0
    name: str = ""


class Operation(NamedTuple):
    type: int
    inputs: Sequence[int]
    outputs: Sequence[int]


class Subgraph(NamedTuple):
    operands: Sequence[Operand]
    operations: Sequence[Operation]
    input_indexes: Sequence[int]
    output_indexes: Sequence[int]


class ConstantPool(Protocol):
    @property
    def buf(self) -> memoryview: ...


@dataclass(frozen=True)
class Model:
    """A graph. Constants lie in `operand_values`, or in `pools` of `hal.Memory`."""

    main: Subgraph
    referenced: Sequence[Subgraph] = ()
    operand_values: bytes = field(default=b"", repr=False)
    pools: Sequence[ConstantPool] = ()
    relaxed: bool = False
    """Allows float32 to be computed with the range and precision of float16."""
    extension_name_to_prefix: Sequence[ExtensionPrefix] = ()


def declared_shape(operand: Operand) -> Shape | None:
    """In the form that the rest of nnburst uses."""
    if not operand.dimensions and operand.type in TENSOR_TYPES:
        return None
    return tuple(extent or UNKNOWN for extent in operand.dimensions)
