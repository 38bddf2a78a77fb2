"""Where arguments in private memory go in a shared pool. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnburst_shared.contract.elements import ALIGNMENT, name_of, round_up
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Argument, Array, TensorSpec

RequestArgument = Argument | Array | bytes | bytearray | memoryview | None


class Move(NamedTuple):
    position: int
    array: Array
    offset: int


class Relocation(NamedTuple):
    arguments: tuple[Argument | None, ...]
    moves: list[Move]
    pool_size: int
    """0 if nothing moves."""


def relocate(
    role: str,
    specs: Sequence[TensorSpec],
    given: Sequence[RequestArgument],
    own_pools: int,
    new_pool: int,
) -> Relocation:
    """Lays the private arguments out in order in `new_pool`, each padded to the alignment."""
    if len(given) != len(specs):
        raise InvalidArgumentError(f"expected {len(specs)} {role}s, got {len(given)}")
    arguments: list[Argument | None] = []
    moves = []
    size = 0
    for position, (spec, argument) in enumerate(zip(specs, given, strict=True)):
        label = f"{role} {spec.name!r}"
        if argument is None or isinstance(argument, Argument):
            if argument and argument.pool_index not in range(own_pools):
                raise InvalidArgumentError(
                    f"{label} is in pool {argument.pool_index}, but there are {own_pools} pools"
                )
            arguments.append(argument)
            continue
        array = _as_array(label, spec, argument)
        if role == "output" and not array.flags.writeable:
            raise InvalidArgumentError(f"{label} is read-only")
        # An output's array is only room: the reply has the shape.
        dimensions = array.shape if role == "input" and array is argument else None
        room = round_up(array.nbytes) or ALIGNMENT
        arguments.append(Argument(new_pool, size, array.nbytes, dimensions, room - array.nbytes))
        moves.append(Move(position, array, size))
        size += room
    return Relocation(tuple(arguments), moves, size)


def _as_array(label: str, spec: TensorSpec, argument: object) -> Array:
    if isinstance(argument, bytes | bytearray | memoryview) and memoryview(argument).c_contiguous:
        return np.frombuffer(argument, np.uint8)
    if not isinstance(argument, np.ndarray) or argument.dtype.hasobject:
        raise InvalidArgumentError(
            f"{label} must be an Argument, a numeric array, contiguous bytes or None, "
            f"not {type(argument).__name__}"
        )
    if argument.dtype != spec.dtype:
        raise InvalidArgumentError(f"{label} expects {name_of(spec.dtype)}, got {argument.dtype}")
    return argument
